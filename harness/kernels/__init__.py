"""narrowbench's own Triton kernels. They need no FP8 or FP4 hardware."""
