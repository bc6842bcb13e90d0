"""FlashInfer's casts to NVFP4 and MXFP8."""

from functools import partial

import torch
from torch import Tensor

from narrowbench.harness.adapters import BLACKWELL, Needs, Prepared, version_of
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.casts import MxInputs, Nvfp4Inputs


# In 0.6.12 these two build on Hopper too, as kernels with an empty body.
@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    import flashinfer

    options = {"sf_vec_size": 16, "sf_use_ue8m0": False, "is_sf_swizzled_layout": True}
    run = partial(flashinfer.fp4_quantize, inputs.x, inputs.global_scale, **options)
    return Prepared(run, layouts.from_swizzled, version_of("flashinfer"))


@Needs(min_capability=BLACKWELL, values={"block_size": [32]})
def mxfp8_quant(inputs: MxInputs) -> Prepared:
    import flashinfer

    def decode(raw: tuple[Tensor, Tensor]) -> Cast:
        data, scales = raw
        return Cast(data.view(torch.float8_e4m3fn), scales.view(len(data), -1))

    run = partial(flashinfer.mxfp8_quantize, inputs.x, is_sf_swizzled_layout=False)
    return Prepared(run, decode, version_of("flashinfer"))
