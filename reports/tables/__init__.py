"""Figures as tables of finished text, for any renderer."""
