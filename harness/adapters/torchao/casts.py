"""torchao's casts."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    Needs,
    Prepared,
    require_stochastic_rounding,
    version_of,
)
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.common.device_code import require_code
from narrowbench.harness.adapters.common.torch_compile import compiled
from narrowbench.harness.adapters.torchao import releases as release
from narrowbench.harness.formats import hadamard
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import MxInputs, Nvfp4Inputs, RhtInputs
from narrowbench.harness.records.cells import UnsupportedError

_ELEMENT_DTYPES = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
_BF16 = {"dtype": ["bf16"]}


@Needs(min_capability=(8, 9), on_cpu=True)
def mx_compiled(inputs: MxInputs) -> Prepared:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    mode, size, (dim,) = inputs.mode, inputs.block_size, inputs.mode.dims
    dtype, scaling = _ELEMENT_DTYPES[str(mode.format)], ScaleCalculationMode(mode.scaling)

    def cast(x: Tensor) -> tuple[Tensor, Tensor]:
        scales, data = to_mx(x.t().contiguous() if dim else x, dtype, size, scaling)
        return data.t() if dim else data, scales

    return compiled(cast, inputs.x, partial(_decode_mx, dim), version_of("torchao"))


@Needs(min_capability=(8, 9), multiples={"m": 128, "k": 128}, values={"block_size": [8, 16, 32]})
def mx_triton(inputs: MxInputs) -> Prepared:
    from torchao.prototype.mx_formats import kernels

    (dim,), options = inputs.mode.dims, release.mx_triton_options(str(inputs.mode.scaling))
    cast = kernels.triton_to_mxfp8_dim1 if dim else kernels.triton_to_mxfp8_dim0
    run = partial(cast, inputs.x, inputs.block_size, **options)
    return Prepared(run, partial(_decode_mx, dim), version_of("torchao"))


@Needs(min_capability=BLACKWELL, multiples={"m": 32, "k": 32}, values={"block_size": [32]})
def mx_cuda(inputs: MxInputs) -> Prepared:
    import torchao
    from torchao.prototype.mx_formats.kernels import mxfp8_quantize_cuda

    if torchao.skip_loading_so_files:
        raise UnsupportedError(
            f"{version_of('torchao')} does not load its CUDA kernels with {version_of('torch')}"
        )
    require_code(version_of("torchao"), Path(torchao.__path__[0]).glob("_C_mxfp8*.so"), ptx=True)
    options = {"rowwise": False, "colwise": True, "scaling_mode": inputs.mode.scaling}
    return Prepared(
        partial(mxfp8_quantize_cuda, inputs.x, **options),
        lambda raw: _decode_mx(1, (raw[1], raw[3].view(torch.uint8).contiguous())),
        version_of("torchao"),
        notes=("writes its scales column-major, as its vendor documents",),
    )


def _decode_mx(dim: int, raw: tuple[Tensor, Tensor]) -> Cast:
    data, scales = raw
    return Cast(data.t() if dim else data, scales.view(torch.uint8))


@Needs(min_capability=(8, 9), on_cpu=True, values=_BF16)
def nvfp4_compiled(inputs: Nvfp4Inputs) -> Prepared:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    decode_scale = 1 / inputs.global_scale.reshape(())

    def cast(x: Tensor) -> tuple[Tensor, Tensor]:
        scales, data = nvfp4_quantize(x, 16, per_tensor_scale=decode_scale)
        return data, to_blocked(scales)

    return compiled(cast, inputs.x, layouts.from_swizzled, version_of("torchao"))


@Needs(min_capability=BLACKWELL, values=_BF16)
def nvfp4_triton(inputs: Nvfp4Inputs) -> Prepared:
    from torchao.prototype.mx_formats import kernels

    release.require_nvfp4_triton()
    return Prepared(
        partial(kernels.triton_quantize_nvfp4, inputs.x, 1 / inputs.global_scale),
        lambda raw: layouts.from_swizzled((raw[1], raw[0])),
        version_of("torchao"),
    )


@Needs(min_capability=BLACKWELL, multiples={"m": 128, "k": 128})
def rht_triton(inputs: RhtInputs) -> Prepared:
    release.require_hadamard()
    from torchao.prototype.moe_training.nvfp4_training import (
        hadamard_amax_triton,
        hadamard_quantize_row_col_triton,
    )

    x, options = inputs.x, dict[str, Any](stochastic_rounding=inputs.stochastic)
    if inputs.stochastic:
        require_stochastic_rounding()
        names = "col_seed_base", "col_offset_base", "row_seed_base", "row_offset_base"
        options |= {name: torch.tensor([n], device=x.device) for n, name in enumerate(names)}

    def run() -> tuple[Tensor, ...]:
        amaxes = hadamard_amax_triton.triton_rht_amax(x, hadamard.SIGNS)
        cast = hadamard_quantize_row_col_triton.triton_rht_quantize_row_col
        return *cast(x, *amaxes, hadamard.SIGNS, **options), *amaxes

    def decode(raw: tuple[Tensor, ...]) -> list[Cast]:
        columns, column_scales, rows, row_scales, column_amax, row_amax = raw
        return [
            layouts.from_swizzled((rows, row_scales), layouts.scale_from_amax(row_amax)),
            layouts.from_swizzled((columns, column_scales), layouts.scale_from_amax(column_amax)),
        ]

    return Prepared(run, decode, version_of("torchao"))
