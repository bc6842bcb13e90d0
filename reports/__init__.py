"""Load stored results, derive figures from them, and render reports."""
