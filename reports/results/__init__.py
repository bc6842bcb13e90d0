"""Load and validate stored results."""
