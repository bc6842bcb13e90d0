"""Expert layers, and the grouped products inside them.

`m` counts tokens, `k` is the hidden size, and `n` is one expert's width. `n` and `experts` are one
GPU's share, so the whole layer has `experts` times `ep_size` of them.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from narrowbench.harness.records.operations import int4
from narrowbench.harness.records.operations.description import Description

FORMATS = ("fp8-block", "fp8-channel", "fp8-tensor", "mxfp4", "nvfp4", "int4", "bf16")
# The timed weights and the probe's, an engine's copy of each, and one more while it repacks.
_COPIES_OF_WEIGHTS = 5
_SMALL = {"m": 72, "n": 256, "k": 512, "experts": 8, "top_k": 4}
_SMALL_GROUPS = {"m": 72, "n": 256, "k": 1024, "experts": 4}
# More than a byte can number, and about one in ten has no row.
_MANY_GROUPS = {"m": 700, "n": 128, "k": 128, "experts": 300}


def _probe_shapes(small: dict[str, int]) -> dict[str, dict[str, int]]:
    """Give the probes' shapes. Engines compile for each shape of weight, so only M varies."""
    return {"small": small, "one-row": small | {"m": 1}, "partial-tile": small | {"m": 1093}}


def _layer_footprint(case: Mapping[str, Any]) -> float:
    form = case.get("format", "bf16")
    size = 2 if form == "bf16" else 1 if form.startswith("fp8") else 0.6
    weights = 3 * size * case["experts"] * case["n"] * case["k"]
    between = 4 * case["m"] * case["top_k"] * (case["k"] + 3 * case["n"])
    return float(_COPIES_OF_WEIGHTS * weights + between + 32 * case["m"] * case["k"])


def _layer_flaw(case: Mapping[str, Any]) -> str | None:
    whole = case["experts"] * case["ep_size"]
    if case["routing"] == "shared" and case["ep_size"] > 1:
        return "no engine fuses a shared expert under EP"
    return f"top_k is more than the {whole} experts" if case["top_k"] > whole else None


_ROUTING: dict[str, tuple[int | str, ...]] = {
    "routing": ("uniform", "skewed", "shared"),
    "ep_size": (1,),
}
_layer = partial(
    Description,
    builder="harness.operations.experts:moe",
    axes=("m", "n", "k", "experts", "top_k"),
    rate="flops",
    probe_shapes=_probe_shapes(_SMALL),
    flaw=_layer_flaw,
    footprint=_layer_footprint,
    keeps_weights=True,
)

DESCRIPTIONS = [
    _layer(
        name="moe",
        title="A whole expert layer, from its tokens and their routing",
        axes_note="M is tokens, K the hidden size, and N one expert's width on this GPU.",
        error_note=(
            "A right kernel that quantises the activations to FP8 is 4 to 5% off, and more if it "
            "also requantises the weights."
        ),
        fields={
            "format": FORMATS,
            "activation": ("silu", "gelu", "gpt-oss"),
            **_ROUTING,
            **int4.FIELDS,
        },
        optional={name: {"format": "int4"} for name in int4.FIELDS},
        arguments=(
            *("x", "topk_ids", "topk_weights", "format", "activation", "input_limits"),
            *("w13", "w13_scales", "w13_global_scales", "w13_bias"),
            *("w2", "w2_scales", "w2_global_scales", "w2_bias"),
            *("w13_zeros", "w2_zeros", "group_size", "dtype"),
        ),
        probed_values={"activation": ("silu", "gelu")},
    ),
    _layer(
        name="bf16-moe",
        title="An expert layer with unquantised weights",
        fields=_ROUTING,
        yardstick="BF16",
    ),
    Description(
        name="grouped-gemm",
        title="FP8 products of M rows in all, each with its own expert's weight",
        builder="harness.operations.grouped_gemm:grouped_gemm",
        axes=("m", "n", "k", "experts"),
        rate="flops",
        fields={"format": ("fp8-block", "fp8-channel"), "layout": ("contiguous", "masked")},
        arguments=(
            *("a", "a_scales", "b", "b_scales", "starts", "counts", "row_groups"),
            *("format", "layout"),
        ),
        probe_shapes=_probe_shapes(_SMALL_GROUPS) | {"many-experts": _MANY_GROUPS},
        footprint=lambda case: (
            16 * (case["m"] + case["experts"] * case["n"]) * case["k"] + 24 * case["m"] * case["n"]
        ),
    ),
]
