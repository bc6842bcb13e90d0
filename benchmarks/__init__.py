"""Benchmarks of narrowbench itself. docs/published.md gives their figures."""
