"""FP8 quantisation in CUDA C++.

narrowbench run vllm --suite fp8-quant --kernel examples/cuda_kernel
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import narrowbench

from . import nvcc


@functools.cache
def launcher() -> Callable[..., bytes | None]:
    major, minor = torch.cuda.get_device_capability()
    architecture = f"{major}{minor}{'a' if major >= 9 else ''}"
    launch = ctypes.CDLL(str(nvcc.build(Path(__file__).parent, architecture))).launch
    launch.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    launch.restype = ctypes.c_char_p
    return launch


@narrowbench.kernel(
    "fp8-quant",
    "mine/cuda",
    env="vllm",  # For its nvcc.
    min_capability=(8, 9),
    multiples={"k": 128},
    values={"dtype": ["bf16"]},
)
def quantise(x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    (m, k), pitch, launch = x.shape, x.stride(0), launcher()
    if x.stride(1) != 1 or pitch % 4 or x.data_ptr() % 8:
        raise ValueError("each row must be contiguous, and aligned to 8 bytes")

    def run() -> tuple[Tensor, Tensor]:
        codes = x.new_empty(m, k, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(k // 128, m, dtype=torch.float32)
        stream = torch.cuda.current_stream().cuda_stream
        addresses = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        if failure := launch(*addresses, m, k, pitch, stream):
            raise RuntimeError(failure.decode())
        return codes, scales.T

    return run
