"""Check and time one cell."""
