"""Runs any step in a loop that XLA compiles, on any device."""
