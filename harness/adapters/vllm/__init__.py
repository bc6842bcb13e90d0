"""vLLM's kernels, layers and engine."""
