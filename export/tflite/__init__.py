"""From a traced model to a TFLite file in float."""
