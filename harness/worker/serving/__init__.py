"""Measure a real server, on dummy weights."""
