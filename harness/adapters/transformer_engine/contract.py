"""TransformerEngine without a GPU."""

import importlib
from typing import Any

import torch

from narrowbench.harness.adapters.transformer_engine.casts import decode
from narrowbench.harness.fake_gpu.launches import Launches
from narrowbench.harness.operations import OPERATIONS


def set_up(launches: Launches) -> None:
    pytorch = importlib.import_module("transformer_engine.pytorch")
    extension = importlib.import_module("transformer_engine_torch")

    def empty(quantizer: Any, shape: list[int], dtype: torch.dtype, *_: Any) -> Any:
        """Allocate the output on the CPU.

        The extension allocates on the GPU. The Python side knows the same shapes.
        """
        buffers = {name[1:]: x for name, x in quantizer.alloc_tensors(shape, device="cpu").items()}
        options = quantizer.storage_metadata(dtype)["nontensor_kwargs"]
        return pytorch.NVFP4Tensor(shape=shape, dtype=dtype, **buffers, **options)

    launches.bind_native(extension, "create_empty_quantized_tensor", empty)
    launches.bind_native(extension, "quantize")


def _reference_cast() -> str:
    from transformer_engine.pytorch.custom_recipes import reference_nvfp4, reference_utils

    problem = OPERATIONS["nvfp4-rht"].build(
        {"m": 144, "k": 160, "rounding": "nearest"}, torch.device("cpu")
    )
    theirs = reference_nvfp4.NVFP4QuantizerRef(
        dtype=reference_utils.Fp4Formats.E2M1, rowwise=True, columnwise=True, with_rht=True
    ).quantize(problem.inputs.x)
    rows = decode(theirs.data, theirs.scale, theirs.global_amax_row)
    problem.judge([rows, decode(theirs.data_t, theirs.scale_t, theirs.global_amax_col)])
    return "its reference cast passes our judge"


COMPARISONS = [_reference_cast]
