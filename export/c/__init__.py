"""Prints a network as plain C."""
