"""Runs exported files in their real runtimes, in this process or in a child."""
