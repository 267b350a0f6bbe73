"""`Network`, the IR of a whole model without loops: its file form and its rewrites."""
