"""Limits that both the command line and the readers of files hold."""

# Kernels take each dimension as a 32-bit integer.
MAX_DIMENSION = 2**31 - 1
