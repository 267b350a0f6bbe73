"""Compiles a program to one whole-sequence GPU kernel, as PTX that XLA launches."""
