"""torchao's kernels."""
