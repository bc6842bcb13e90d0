"""TransformerEngine's kernels."""
