"""The ahead-of-time NVFP4 kernels that sgl-kernel shipped before SGLang moved them to its JIT."""

from functools import partial

from narrowbench.harness.adapters import BLACKWELL, Needs, Prepared, version_of
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.sgl_kernel import releases as release
from narrowbench.harness.operations.casts import Nvfp4Inputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs


@Needs(min_capability=BLACKWELL)
def nvfp4_quant(inputs: Nvfp4Inputs) -> Prepared:
    run = partial(release.load().scaled_fp4_quant, inputs.x, inputs.global_scale)
    return layouts.with_undefined_padding(run, version_of("sgl_kernel"))


@Needs(min_capability=BLACKWELL, multiples={"n": 32, "k": 32})
def cutlass_nvfp4(inputs: Nvfp4GemmInputs) -> Prepared:
    run = partial(release.load().cutlass_scaled_fp4_mm, *layouts.cutlass_fp4_arguments(inputs))
    return Prepared(run, library=version_of("sgl_kernel"))
