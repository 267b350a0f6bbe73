"""Runs a whole model a chunk at a time, with its state made explicit. Streaming export uses it too."""
