"""Benchmarks of narrowbench itself. docs/method.md gives their figures."""
