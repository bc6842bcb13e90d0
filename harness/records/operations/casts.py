"""Passes over one M x K matrix: the casts to block formats, and a plain copy."""

from dataclasses import dataclass
from functools import partial

from narrowbench.harness.records.operations.description import MEMORY, Description, Mode


@dataclass(frozen=True)
class CastMode:
    dims: tuple[int, ...]  # 0 for blocks along a row, 1 for blocks down a column.
    # Without a format, each block is divided by its largest magnitude and stays in BF16.
    format: str | None = None
    scaling: str | None = None

    def words(self, *, with_format: bool) -> list[str]:
        words = *(f"dim{dim}" for dim in self.dims), with_format and self.format, self.scaling
        return [word for word in words if word]


_DIMS = (0,), (1,), (0, 1)
_QUANTISING = [
    CastMode(dims, format, scaling)
    for dims in _DIMS
    for format in ("mxfp8", "mxfp4")
    for scaling in ("floor", "rceil")
]
# Under torchao's names, such as "dim0_dim1" and "dim1_mxfp8_rceil".
MX_MODES = {
    "_".join(mode.words(with_format=True)): mode for mode in [*map(CastMode, _DIMS), *_QUANTISING]
}

_PROBE_SHAPES = {
    "small": {"m": 168, "k": 256},
    "one-row": {"m": 1, "k": 384},
    "partial-tile": {"m": 1093, "k": 256},
    "partial-block": {"m": 37, "k": 1456},
}
_pass = partial(
    Description,
    axes=("m", "k"),
    rate="bytes",
    activations=("m", "k"),
    probe_shapes=_PROBE_SHAPES,
    footprint=lambda case: 12 * case["m"] * case["k"],
)
_INPUTS = {"inputs": ("gaussian", "outliers")}
_BF16, _EITHER = {"dtype": ("bf16",)}, {"dtype": ("bf16", "fp16")}

DESCRIPTIONS = [
    _pass(
        name="fp8-quant",
        title="Cast to FP8, with a scale for each 1 x 128",
        builder="harness.operations.casts:fp8_quant",
        fields={**_EITHER, **_INPUTS},
        arguments=("x",),
    ),
    _pass(
        name="nvfp4-quant",
        title="Cast to NVFP4, with a given global scale",
        builder="harness.operations.casts:nvfp4_quant",
        fields={**_EITHER, **_INPUTS},
        arguments=("x", "global_scale"),
    ),
    _pass(
        name="nvfp4-rht",
        title="NVFP4 training cast, with the Hadamard transform",
        builder="harness.operations.casts:nvfp4_rht",
        fields={**_BF16, **_INPUTS, "rounding": ("nearest", "stochastic")},
        arguments=("x", "stochastic"),
    ),
    _pass(
        name="mx-cast",
        title="Cast to MXFP8 or MXFP4",
        builder="harness.operations.casts:mx_cast",
        fields={**_BF16, **_INPUTS, "block_size": (32,)},
        arguments=("x", "format", "scaling", "dims", "block_size"),
        probed_values={"block_size": (16, 32)},
        modes={
            name: Mode((mode.format or "").upper(), " ".join(mode.words(with_format=False)))
            for name, mode in MX_MODES.items()
        },
    ),
    _pass(
        name="silu-quant",
        title="SiLU of the gate times the up projection, cast to FP8 for each 1 x 128",
        builder="harness.operations.fused_casts:silu_quant",
        fields=_BF16,
        arguments=("x",),
    ),
    _pass(
        name="rms-norm-quant",
        title="RMSNorm, cast to FP8 for each 1 x 128",
        builder="harness.operations.fused_casts:rms_norm_quant",
        fields=_BF16,
        arguments=("x", "weight", "epsilon"),
    ),
    _pass(name="copy", title="Copy", builder="harness.operations.copy:copy", ceiling=MEMORY),
]
