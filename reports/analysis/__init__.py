"""Figures, ranks and findings, as numbers."""
