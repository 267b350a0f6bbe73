"""Compiles a program to one whole-sequence CPU kernel, through LLVM."""
