"""Holds a file to its model before it is written."""
