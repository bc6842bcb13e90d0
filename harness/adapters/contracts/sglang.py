"""SGLang without a GPU."""

import importlib
from typing import Any

from harness.adapters.contracts import deepgemm
from harness.adapters.sglang import has_jit_kernel
from harness.contract.launches import Launches


def set_up(launches: Launches) -> None:
    def load_jit(name: str, *args: Any, cuda_wrappers: Any = None, **options: Any) -> Any:
        return launches.jit_module(name, [export for export, _ in cuda_wrappers or []])

    importlib.import_module("sgl_kernel")
    deepgemm.set_up(launches, "deep_gemm")
    package = "sglang.jit_kernel" if has_jit_kernel() else "sglang.kernels.jit"
    importlib.import_module(f"{package}.utils").load_jit = load_jit  # type: ignore[attr-defined]
