"""Decide whether a kernel is right, and whether its timed call does the work."""
