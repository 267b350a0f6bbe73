"""Follows time through a model's graph, and computes each operation on one chunk of a stream."""
