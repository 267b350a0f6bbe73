"""Rewrites a float file in fewer bits."""
