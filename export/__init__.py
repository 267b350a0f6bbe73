"""Verified export to TFLite, TFLite Micro and ONNX."""
