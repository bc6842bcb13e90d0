"""Build only the part of FlashInfer's CUTLASS expert module that per-tensor FP8 calls.

It is vLLM's default for that format on Hopper. The whole module has every pair of types, and takes
hours of CPU time. The part has the same sources and flags, and so the same kernels. The other
pairs' symbols stay unbound, so calling one would end the process and could not give a time.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from narrowbench.harness.adapters import HOPPER

_DISPATCHERS, _FP8_DISPATCHER = "moe_gemm_kernels_*.cu", "moe_gemm_kernels_fp8_fp8.cu"
_KERNELS, _FP8_KERNEL = "*.generated.cu", "__nv_fp8_e4m3, __nv_fp8_e4m3, __nv_bfloat16"


def select_module(weight_format: str) -> None:
    """Choose the build that FlashInfer's next expert layers call."""
    if torch.cuda.get_device_capability() == HOPPER:
        from flashinfer.fused_moe import core

        whole = _whole_module()
        core.get_cutlass_fused_moe_module = _fp8_module if weight_format == "fp8-tensor" else whole


@functools.cache
def _whole_module() -> Any:
    from flashinfer.fused_moe import core

    return core.get_cutlass_fused_moe_module


@functools.cache
def _fp8_module(*args: Any) -> Any:
    from flashinfer.fused_moe import core

    spec = fp8_part(core.gen_cutlass_fused_moe_sm90_module())
    with mock.patch.object(core, "gen_cutlass_fused_moe_sm90_module", return_value=spec):
        return _whole_module().__wrapped__(*args)


def fp8_part(spec: Any) -> Any:
    """Give FlashInfer's build recipe without the sources of other types, unless it is prebuilt."""
    if spec.is_aot:
        return spec
    # Ninja starts them in this order, and the hand-written ones take longest.
    sources = sorted(filter(_is_needed, spec.sources), key=lambda file: file.match(_KERNELS))
    flags = [*spec.extra_ldflags, "-Wl,-z,lazy"]
    return replace(spec, name=f"{spec.name}_fp8", sources=sources, extra_ldflags=flags)


def _is_needed(source: Path) -> bool:
    if source.match(_KERNELS):
        return _FP8_KERNEL in source.read_text()
    return source.name == _FP8_DISPATCHER or not source.match(_DISPATCHERS)
