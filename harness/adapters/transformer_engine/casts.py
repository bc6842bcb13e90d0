"""TransformerEngine's NVFP4 training cast."""

from pathlib import Path

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BLACKWELL,
    Needs,
    Prepared,
    require_stochastic_rounding,
    version_of,
)
from narrowbench.harness.adapters.common.device_code import require_code
from narrowbench.harness.adapters.common.layouts import scale_from_amax
from narrowbench.harness.formats.nvfp4 import BLOCK_SIZE
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import RhtInputs


@Needs(min_capability=BLACKWELL)
def nvfp4_rht(inputs: RhtInputs) -> Prepared:
    import transformer_engine
    from transformer_engine.pytorch import NVFP4Quantizer

    files = Path(transformer_engine.__path__[0]).rglob("libtransformer_engine.so")
    require_code(version_of("transformer_engine"), files, specific=True)
    x, is_desktop = inputs.x, torch.cuda.get_device_capability() >= (12, 0)
    if inputs.stochastic:
        require_stochastic_rounding()
    quantizer = NVFP4Quantizer(
        rowwise=True,
        columnwise=True,
        with_rht=True,
        with_post_rht_amax=True,
        with_random_sign_mask=True,
        stochastic_rounding=inputs.stochastic,
    )
    out = quantizer.make_empty(x.shape, dtype=x.dtype, device=x.device)

    def run() -> list[tuple[Tensor, Tensor, Tensor]]:
        quantizer.update_quantized(x, out)
        return [
            (out._rowwise_data, out._rowwise_scale_inv, out._amax_rowwise),
            (out._columnwise_data, out._columnwise_scale_inv, out._amax_columnwise),
        ]

    is_fused = not (is_desktop or x.shape[0] % 64 or x.shape[1] % 128)
    return Prepared(
        run,
        lambda raw: [decode(*part) for part in raw],
        version_of("transformer_engine"),
        notes=() if is_fused else ("takes the unfused path for this shape or GPU",),
    )


def decode(data: Tensor, scales: Tensor, amax: Tensor) -> Cast:
    """Decode one output, whose scales are padded but not swizzled."""
    linear = scales[: len(data), : 2 * data.shape[1] // BLOCK_SIZE].contiguous()
    return Cast(data, linear.view(torch.float8_e4m3fn), scale_from_amax(amax))
