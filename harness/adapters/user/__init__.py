"""Kernels from a user's own files."""
