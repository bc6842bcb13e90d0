"""Find a user's own kernels, and the files that they need."""
