"""What needs only torch: cuBLAS, plain and compiled code, and narrowbench's own kernels."""
