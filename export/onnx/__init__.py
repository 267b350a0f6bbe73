"""From a traced model to an ONNX file in float."""
