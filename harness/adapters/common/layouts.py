"""The layouts that kernels ask for, and that they write."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import Prepared
from narrowbench.harness.formats.elements import E2M1, E4M3
from narrowbench.harness.formats.layouts import round_up, swizzle, unswizzle
from narrowbench.harness.formats.nvfp4 import BLOCK_SIZE, Nvfp4Tensor
from narrowbench.harness.judges import wrong_form
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs
from narrowbench.harness.records.cells import UnmetNeedError


def column_major(scales: Tensor, row_multiple: int = 1) -> Tensor:
    """Give the same values with strides (1, rows rounded up to `row_multiple`)."""
    rows, columns = scales.shape
    padded = scales.new_zeros(columns, round_up(rows, row_multiple))
    return padded.T[:rows].copy_(scales)


def tma_aligned(scales: Tensor) -> Tensor:
    """Give the scales column-major, with each column on a 16-byte boundary.

    Hopper's copy engine needs that.
    """
    return column_major(scales, row_multiple=4)


def is_blackwell() -> bool:
    return torch.cuda.get_device_capability()[0] >= 10


def deepgemm_scales(
    inputs: Fp8GemmInputs, transform: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Lay the scales out ahead, or DeepGEMM launches a kernel to do so in every call."""
    if not is_blackwell():
        return tma_aligned(inputs.a.scales), inputs.b.scales
    if not inputs.pow2_scales:
        raise UnmetNeedError("needs power-of-two scales on Blackwell: add --set scales=pow2")
    (m, n, k), recipe = inputs.shape, (1, 128, 128)
    return (
        transform(inputs.a.scales, m, k, recipe, is_sfa=True),
        transform(inputs.b.scales, n, k, recipe, is_sfa=False),
    )


def swizzled_scales(x: Nvfp4Tensor) -> Tensor:
    """Swizzle the scales, into the nominal shape that GEMMs check.

    Its rows are padded to 128, and its columns to 4.
    """
    return swizzle(x.scales).view(-1, round_up(x.scales.shape[1], 4))


def cutlass_fp4_arguments(inputs: Nvfp4GemmInputs) -> tuple[Tensor | torch.dtype, ...]:
    """Give the arguments of the CUTLASS FP4 GEMM.

    vLLM, SGLang and sgl-kernel share this signature. B is not transposed.
    """
    a, b = inputs.a, inputs.b
    return a.data, b.data, swizzled_scales(a), swizzled_scales(b), inputs.alpha(), inputs.dtype


def from_swizzled(raw: tuple[Tensor, Tensor], global_scale: Tensor | None = None) -> Cast:
    """Decode NVFP4 codes and their swizzled scales."""
    data, scales = raw
    rows, columns = len(data), 2 * data.shape[1] // BLOCK_SIZE
    size = round_up(rows, 128), round_up(columns, 4)
    if scales.nbytes != size[0] * size[1] or not scales.is_contiguous():
        found = f"{scales.nbytes} bytes with strides {scales.stride()}"
        raise wrong_form(
            "the swizzled scale matrix", found, f"{size[0] * size[1]} contiguous bytes"
        )
    padded = unswizzle(scales.view(torch.uint8), *size)
    padding = torch.cat([padded[rows:].flatten(), padded[:rows, columns:].flatten()])
    linear = padded[:rows, :columns].contiguous()
    return Cast(
        data.view(torch.uint8),
        linear.view(torch.float8_e4m3fn),
        global_scale,
        padding.view(torch.float8_e4m3fn) if len(padding) else None,
    )


def with_undefined_padding(run: Callable[[], Any], library: str) -> Prepared:
    """Wrap an NVFP4 cast whose vendor says that the padding of its scales is not to be read."""
    return Prepared(
        run,
        lambda raw: replace(from_swizzled(raw), padding=None),
        library,
        notes=("leaves the padding of its scales undefined, as its vendor documents",),
    )


def mx_casts(raw: list[tuple[Tensor, Tensor]]) -> Cast | list[Cast]:
    """Decode the codes and scales of one dimension, or of both."""
    casts = [Cast(*part) for part in raw]
    return casts if len(casts) > 1 else casts[0]


def rht_casts(raw: list[tuple[Tensor, Tensor, Tensor]]) -> list[Cast]:
    """Decode the codes, swizzled scales and amax of the rows, and of the columns."""
    return [from_swizzled((data, scales), scale_from_amax(amax)) for data, scales, amax in raw]


def scale_from_amax(amax: Tensor) -> Tensor:
    return E4M3.largest * E2M1.largest / amax.double()
