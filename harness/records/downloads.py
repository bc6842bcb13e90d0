"""The variables that give a worker the files which the host fetched beside the lock's wheels."""

CUBINS = "FLASHINFER_CUBIN_DIR"
CUDA_COMPAT = "NARROWBENCH_CUDA_COMPAT"  # The folder's name is the libraries' version.
