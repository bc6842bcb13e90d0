"""Runs in a vendor's image: load its kernels and use its compiler, with no GPU driver."""

import ctypes
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from harness import toolchain

ENTRY_POINTS = {
    "vllm": {
        "vllm._C_stable_libtorch": [],
        "vllm._custom_ops": ["cutlass_scaled_mm", "cutlass_scaled_mm_supports_block_fp8"],
        "vllm.model_executor.layers.quantization.utils.fp8_utils": [
            "get_w8a8_block_fp8_configs",
            "w8a8_triton_block_scaled_mm",
        ],
        "vllm.third_party.deep_gemm": ["fp8_gemm_nt", "transform_sf_into_required_layout"],
        "vllm.utils.deep_gemm": ["_import_deep_gemm", "fp8_gemm_nt"],
    },
    "sglang": {
        "deep_gemm": ["fp8_gemm_nt", "set_pdl", "transform_sf_into_required_layout"],
        "flashinfer.gemm": ["fp8_blockscale_gemm_sm90"],
        "sgl_kernel": ["fp8_blockwise_scaled_mm"],
        "sglang.srt.layers.quantization.fp8_kernel": [
            "get_w8a8_block_fp8_configs",
            "w8a8_block_fp8_matmul_triton",
        ],
    },
}
OPERATORS = {
    "vllm": ("_C", "cutlass_scaled_mm"),
    "sglang": ("sgl_kernel", "fp8_blockwise_scaled_mm"),
}
HOPPER_SOURCE = """
#include <cuda/std/cstdint>
#include <cuda_fp8.h>
__global__ void narrow(const float* in, __nv_fp8_e4m3* out) {
  asm volatile("wgmma.fence.sync.aligned;");
  out[threadIdx.x] = __nv_fp8_e4m3(in[threadIdx.x]);
}
"""
CUDA_ERROR_STUB_LIBRARY = 34

env, cache = sys.argv[1], Path.home()

# A driver whose every function fails is enough for the loader.
(header,) = Path(sys.prefix).glob("lib/*/site-packages/nvidia/cu13/include/cuda.h")
names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
stub = "".join(f"int {name}() {{ return {CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names)
compiler = ["gcc", "-xc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-"]
subprocess.run(compiler, input=stub, text=True, check=True)
ctypes.CDLL("./libcuda.so.1")

toolchain.configure(cache)
libraries = Path(os.environ["CUDA_HOME"], "lib64")
Path("narrow.cu").write_text(HOPPER_SOURCE)
target = ["-gencode", "arch=compute_90a,code=sm_90a", "-Xcompiler", "-fPIC", "-c"]
subprocess.run(["nvcc", *target, "narrow.cu"], check=True)
link = [f"-L{libraries}", f"-L{libraries / 'stubs'}", "-lcudart", "-lnvrtc", "-lcuda"]
subprocess.run(["g++", "-shared", "narrow.o", *link, "-o", "narrow.so"], check=True)
subprocess.run(["ninja", "--version"], check=True)
print(f"compiled wgmma for sm_90a with nvcc {toolchain.nvcc_version()}")

torch = importlib.import_module("torch")
for module_name, functions in ENTRY_POINTS[env].items():
    module = importlib.import_module(module_name)
    assert all(callable(getattr(module, function)) for function in functions)
namespace, operator = OPERATORS[env]
print(getattr(getattr(torch.ops, namespace), operator).default._schema)
print(f"imported the kernels of {env}")
