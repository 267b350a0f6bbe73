"""Reads a model's trace, on either backend, into one kind of graph."""
