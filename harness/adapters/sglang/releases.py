"""SGLang from 0.5.15 on."""

import importlib
from pathlib import Path
from types import ModuleType

from narrowbench.harness.adapters import require_gpu, version_of
from narrowbench.harness.adapters.sgl_kernel import releases
from narrowbench.harness.records.cells import UnsupportedError

# The modules that have held each part, newest first. A release's files tell which applies, since
# a build from source may call itself any version.
_HOMES = {
    "FP8 GEMM": [
        "kernels.ops.gemm.fp8_kernel",
        "kernels.ops.quantization.fp8_kernel",
        "srt.layers.quantization.fp8_kernel",
    ],
    "FP8 cast": ["kernels.ops.quantization.fp8_kernel", "srt.layers.quantization.fp8_kernel"],
    "CUTLASS FP8 GEMM": ["kernels.ops.gemm.fp8_blockwise_gemm", "jit_kernel.fp8_blockwise_gemm"],
    "NVFP4 kernels": ["jit_kernel.nvfp4"],
    "JIT compiler": ["kernels.jit.utils", "jit_kernel.utils"],
}


def _home(part: str) -> str | None:
    root = Path(importlib.import_module("sglang").__path__[0])
    for name in _HOMES[part]:
        path = root.joinpath(*name.split("."))
        if path.with_suffix(".py").is_file() or (path / "__init__.py").is_file():
            return f"sglang.{name}"
    return None


def load(part: str) -> ModuleType:
    if (name := _home(part)) is None:
        raise UnsupportedError(f"{version_of('sglang')} has no {part} of its own")
    return importlib.import_module(name)


def cutlass_fp8() -> ModuleType:
    """Load the module that has the CUTLASS FP8 GEMM.

    In 0.5.16 a JIT kernel for desktop Blackwell replaced the one in sglang-kernel.
    """
    if _home("CUTLASS FP8 GEMM") is None:
        return releases.load()
    require_gpu((12, 0), version_of("sglang"))
    return load("CUTLASS FP8 GEMM")
