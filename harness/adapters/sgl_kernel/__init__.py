"""sgl-kernel's ahead-of-time kernels."""
