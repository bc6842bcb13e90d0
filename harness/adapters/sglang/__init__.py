"""SGLang's kernels, layers and engine."""
