"""SGLang without a GPU."""

import importlib
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters.common.contract import stop_at
from narrowbench.harness.adapters.deepgemm import contract as deepgemm
from narrowbench.harness.adapters.flashinfer import contract as flashinfer
from narrowbench.harness.adapters.humming import contract as humming
from narrowbench.harness.adapters.sglang import releases as release
from narrowbench.harness.fake_gpu.launches import Launches, NoOutputError
from narrowbench.harness.formats.layouts import round_up


def set_up(launches: Launches) -> None:
    def load_jit(name: str, *args: Any, cuda_wrappers: Any = None, **options: Any) -> Any:
        return launches.jit_module(name, [export for export, _ in cuda_wrappers or []])

    importlib.import_module("sgl_kernel")
    deepgemm.set_up(launches, "deep_gemm")
    layout = importlib.import_module("deep_gemm.utils.layout")
    launches.bind_native(layout, "get_mn_major_tma_aligned_packed_ue8m0_tensor", _packed_scales)
    vars(release.load("JIT compiler"))["load_jit"] = load_jit
    flashinfer.set_up(launches)
    humming.set_up()
    stop_at("cutlass.cute", "compile", "a kernel in the CuTe DSL")
    vars(torch.cuda)["Stream"] = _NoSideStream
    # sgl_kernel hands this one to FlashInfer's CuTe DSL, which takes only a GPU's tensors.
    norm = importlib.import_module("flashinfer.norm")
    vars(norm)["rmsnorm_cute"] = launches.jit_module("flashinfer.norm").rmsnorm_cute


class _NoSideStream(torch.cuda.Stream):
    def __new__(cls, *args: Any, **kwargs: Any) -> "_NoSideStream":
        raise NoOutputError("the layer, up to its second stream")


def _packed_scales(scales: Tensor) -> Tensor:
    """Allocate the packed form of these scales, with four exponents to a word."""
    *stack, rows, columns = scales.shape
    return torch.empty(*stack, -(-columns // 4), round_up(rows, 4), dtype=torch.int32).mT[
        ..., :rows, :
    ]
