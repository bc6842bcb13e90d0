"""vLLM without a GPU."""

import importlib
from typing import Any, NoReturn

import torch

from narrowbench.harness.adapters import layouts
from narrowbench.harness.worker.contract.launches import Launches, NoOutputError
from narrowbench.harness.worker.contract.vendors import (
    deepgemm,
    flashinfer,
    humming,
    ragged_nvfp4,
    require_equal,
)


def set_up(launches: Launches) -> None:
    # vLLM finds its platform through NVML. With none, it would load no operators.
    platforms = importlib.import_module("vllm.platforms")
    importlib.import_module("vllm._C_stable_libtorch")
    cuda = importlib.import_module("vllm.platforms.cuda")
    vars(platforms)["_current_platform"] = cuda.NonNvmlCudaPlatform()
    # vLLM wraps this call to learn of the stream. Otherwise it would make one.
    importlib.import_module("vllm.utils.torch_utils")
    torch.cuda.set_stream(torch.cuda.current_stream())
    humming.set_up()
    deepgemm.set_up(launches, "vllm.third_party.deep_gemm")
    flashinfer.set_up(launches)
    launches.not_entered.add("b12x::blockscaled_serialized")
    # vLLM asks for the CuTe DSL's kernel, which queries the driver as it compiles.
    _stop_at("flashinfer", "mxfp8_quantize", "MXFP8 cast")
    # It asserts that its tensors are on a GPU.
    _stop_at("vllm.utils.flashinfer", "flashinfer_scaled_fp8_mm", "FP8 product")


def _stop_at(module: str, function: str, work: str) -> None:
    def stop(*args: Any, **options: Any) -> NoReturn:
        raise NoOutputError(f"the layer, up to FlashInfer's {work}")

    vars(importlib.import_module(module))[function] = stop


def _nvfp4_operand() -> str:
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as theirs

    x = ragged_nvfp4()
    scales = theirs.convert_swizzled_to_linear(
        layouts.swizzled_scales(x), *x.dequantize().shape, 16
    )
    values = theirs.break_fp4_bytes(x.data, torch.float32).unflatten(1, (-1, 16))
    decoded = values * scales.float()[:, : values.shape[1], None] / x.global_scale
    return require_equal(x.dequantize(), decoded.flatten(1), "NVFP4 packing and swizzle")


COMPARISONS = [_nvfp4_operand]
