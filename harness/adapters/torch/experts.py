"""Expert layers and grouped products in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowbench.harness.adapters import HOPPER, Needs, Prepared, version_of
from narrowbench.harness.formats.weights import Weights
from narrowbench.harness.operations.expert_reference import ACTIVATIONS, MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs

_ANYWHERE = Needs(min_capability=(8, 0), on_cpu=True)


def emulation_note(x: Tensor) -> str:
    wide = "FP16" if x.dtype == torch.float16 else "BF16"
    return f"emulated: decodes the weights to {wide} inside the timed call"


def _decoded(weights: Weights, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return weights.data if weights.format == "bf16" else weights.dequantize().to(dtype)


@_ANYWHERE
def emulated(inputs: MoeInputs) -> Prepared:
    x, routing, experts = inputs.x, inputs.routing, inputs.experts
    numbers = torch.arange(len(experts), dtype=torch.int32, device=x.device)

    def run() -> Tensor:
        owners, order = routing.ids.flatten().sort()
        ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)

        def product(rows: Tensor, weights: Weights, bias: Tensor | None) -> Tensor:
            result = functional.grouped_mm(rows, _decoded(weights, x.dtype).mT, offs=ends).float()
            return result if bias is None else result + bias[owners.clamp_max(len(experts) - 1)]

        gate_up = product(x[order // inputs.top_k], experts.w13, experts.w13_bias)
        hidden = ACTIVATIONS[experts.activation](*gate_up.chunk(2, dim=1)).to(x.dtype)
        terms = product(hidden, experts.w2, experts.w2_bias)
        # The rows of other ranks' experts were never written.
        terms = terms.where((owners < len(experts))[:, None], 0)[order.argsort()]
        by_token = terms.view(*routing.ids.shape, -1) * routing.weights[..., None]
        return by_token.sum(1).to(x.dtype)

    notes = () if experts.format == "bf16" else (emulation_note(x),)
    return Prepared(run, library=version_of("torch"), notes=notes)


def _padding_notes(inputs: GroupedInputs) -> tuple[str, ...]:
    return ("has no mask, so it multiplies the padding too",) if inputs.layout == "masked" else ()


@Needs(min_capability=HOPPER, max_capability=HOPPER, values={"format": ["fp8-channel"]})
def grouped(inputs: GroupedInputs) -> Prepared:
    a, b, ends, rows = inputs.a, inputs.b, inputs.ends, functional.ScalingType.RowWise
    assert a.scales is not None
    assert b.scales is not None
    multiply = functional.scaled_grouped_mm  # type: ignore[attr-defined]
    arguments = a.data, b.data.mT, a.scales[:, 0], rows, b.scales[..., 0], rows
    return Prepared(
        lambda: multiply(*arguments, offs=ends, use_fast_accum=True),
        inputs.valid_rows,
        version_of("torch"),
        notes=_padding_notes(inputs),
    )


@_ANYWHERE
def grouped_emulated(inputs: GroupedInputs) -> Prepared:
    ends = inputs.ends
    return Prepared(
        lambda: functional.grouped_mm(_decoded(inputs.a), _decoded(inputs.b).mT, offs=ends),
        inputs.valid_rows,
        version_of("torch"),
        notes=(emulation_note(inputs.a.data), *_padding_notes(inputs)),
    )
