"""vLLM without a GPU."""

import importlib
from dataclasses import replace

import torch

from narrowbench.harness.adapters.common import int4_layouts, layouts
from narrowbench.harness.adapters.common.contract import ragged_nvfp4, require_equal, stop_at
from narrowbench.harness.adapters.deepgemm import contract as deepgemm
from narrowbench.harness.adapters.flashinfer import contract as flashinfer
from narrowbench.harness.adapters.humming import contract as humming
from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.fake_gpu.launches import Launches
from narrowbench.harness.formats.layouts import unpack_nibbles
from narrowbench.harness.formats.weights import int4_format, quantize_weights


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
    stop_at("flashinfer", "mxfp8_quantize", "FlashInfer's MXFP8 cast")
    # It asserts that its tensors are on a GPU.
    stop_at("vllm.utils.flashinfer", "flashinfer_scaled_fp8_mm", "FlashInfer's FP8 product")
    stop_at("cutlass.cute", "compile", "a kernel in the CuTe DSL")


def _nvfp4_operand() -> str:
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as theirs

    x = ragged_nvfp4()
    scales = theirs.convert_swizzled_to_linear(
        layouts.swizzled_scales(x), *x.dequantize().shape, 16
    )
    values = theirs.break_fp4_bytes(x.data, torch.float32).unflatten(1, (-1, 16))
    decoded = values * scales.float()[:, : values.shape[1], None] / x.global_scale
    return require_equal(x.dequantize(), decoded.flatten(1), "NVFP4 packing and swizzle")


def _int4_checkpoints() -> str:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from vllm.model_executor.layers.quantization.utils import quant_utils as theirs

    form = int4_format(32, "asymmetric", torch.float16)
    weights = quantize_weights(gaussian(24, 64, "b", torch.device("cpu")), form)
    assert weights.zeros is not None
    nibbles, zeros = unpack_nibbles(weights.data).int(), weights.zeros.int()
    expected = {
        ("gptq", "qweight"): theirs.gptq_pack(nibbles.T, 4, 64, 24),
        ("awq", "qweight"): theirs.awq_pack(nibbles.T, 4, 64, 24),
        ("awq", "qzeros"): theirs.awq_pack(zeros.T, 4, 2, 24),
        ("asymmetric", "weight_zero_point"): pack_to_int32((zeros - 8).char(), 4, packed_dim=0),
    }
    for (scheme, name), tensor in expected.items():
        ours = int4_layouts.stored(replace(weights, scheme=scheme))[name]
        require_equal(ours, tensor, f"{name} of {scheme}")
    return "INT4 as GPTQ, AWQ and compressed-tensors pack it"


COMPARISONS = [_nvfp4_operand, _int4_checkpoints]
