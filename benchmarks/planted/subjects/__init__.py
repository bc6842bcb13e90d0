"""Working kernels, one to a file. Those that end in `_triton` need a GPU."""
