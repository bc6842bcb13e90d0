"""vLLM's dense layers with 8-bit or INT4 weights, as it builds them under --linear-backend."""

from functools import partial
from typing import Any

import torch

from narrowbench.harness.adapters import HOPPER, Adapter, Needs, Prepared, engines, version_of
from narrowbench.harness.adapters.engines import checkpoints
from narrowbench.harness.adapters.engines import vllm as engine
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs, W8A16Inputs
from narrowbench.harness.records.cells import UnsupportedError

SLOW_IMPORTS = ("vllm._custom_ops", "vllm.model_executor.layers.linear", *engine.LAYER_IMPORTS)
# How the name of the promised kernel begins, where that is not the flag's value.
_KERNEL_NAMES = {"auto": "", "torch": "pertensortorch"}


def _layer(flag: str, b: Weights, x: torch.Tensor) -> tuple[Any, Any]:
    """Give the loaded layer, and the object that runs its kernel. `x` is the 16-bit input."""
    with engine.started(x, linear_backend=flag):
        from vllm.model_executor.layers.linear import ColumnParallelLinear

        config = engine.quantization(checkpoints.quantization_config(b))
        sizes, prefix = (x.shape[1], len(b.data)), engines.unique_prefix()
        with engines.refusals():
            layer = ColumnParallelLinear(*sizes, bias=False, quant_config=config, prefix=prefix)
        holder = getattr(layer, "scheme", layer.quant_method)
        # Where no kernel takes an AWQ layer's shape, the method itself runs a slower one.
        kernel = getattr(holder, "fp8_linear" if b.format.startswith("fp8") else "kernel", holder)
        if not (name := type(kernel).__name__).lower().startswith(_KERNEL_NAMES.get(flag, flag)):
            raise engines.other_kernel("--linear-backend", flag, name)
        (checkpoints.load_int4 if b.format == "int4" else checkpoints.load_8_bits)(layer, b)
        layer.quant_method.process_weights_after_loading(layer)
    return layer, kernel


def _prepared(flag: str, layer: Any, kernel: Any, given: Any) -> Prepared:
    return Prepared(
        partial(layer.quant_method.apply, layer, given),
        library=version_of("vllm"),
        dispatched=type(kernel).__name__ if flag == "auto" else None,
        is_newer_ptx=type(kernel).__name__.startswith("Marlin"),
    )


def _weight_only(flag: str, needs: Needs) -> Adapter:
    def prepare(inputs: W8A16Inputs | Int4Inputs) -> Prepared:
        return _prepared(flag, *_layer(flag, inputs.b, inputs.a), inputs.a)

    return needs(prepare)


def _w8a8(flag: str, needs: Needs) -> Adapter:
    """The activations come already cast, as a server's fused norm or activation gives them."""

    def prepare(inputs: W8A8Inputs) -> Prepared:
        a = inputs.a
        assert a.scales is not None
        layer, kernel = _layer(flag, inputs.b, a.data.new_empty(a.data.shape, dtype=torch.bfloat16))
        from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

        if (key := kernel.input_quant_key()) is None:
            raise UnsupportedError(f"{type(kernel).__name__} takes no activations that are cast")
        scales = a.scales.squeeze() if a.format == "fp8-tensor" else a.scales
        cast = QuantizedActivation(a.data, scales, torch.bfloat16, a.data.shape, key)
        return _prepared(flag, layer, kernel, cast)

    return needs(prepare)


_AMPERE, _ADA = Needs(min_capability=(8, 0)), Needs(min_capability=(8, 9))
_TILED = Needs(min_capability=(8, 0), multiples={"n": 64, "k": 128})

w8a8_default = _w8a8("auto", _ADA)
w8a8_cutlass = _w8a8("cutlass", _ADA)
w8a8_torch = _w8a8(
    "torch",
    Needs(min_capability=(8, 9), multiples={"n": 16, "k": 16}, values={"format": ["fp8-tensor"]}),
)
int4_default = _weight_only("auto", _AMPERE)
marlin = _weight_only("marlin", _TILED)
humming = _weight_only("humming", _TILED)
machete = _weight_only(
    "machete", Needs(min_capability=HOPPER, max_capability=HOPPER, multiples={"n": 128, "k": 64})
)
