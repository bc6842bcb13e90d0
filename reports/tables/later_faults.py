"""Warn of kernels that an older check passed, and that today's calls wrong."""

from collections.abc import Iterable

from narrowbench.harness.records.results import Measurement

# By implementation, library and arithmetic. docs/check.md has the evidence.
_MISREAD_A_SLICE = [
    ("vllm/cutlass", "vllm 0.26.0", "fp8"),
    ("sglang/cutlass", "sgl_kernel 0.4.4", "fp8"),
    ("flashinfer/blockscale", "flashinfer 0.6.12", "fp8"),
]


def later_faults(rows: Iterable[Measurement]) -> list[str]:
    """A row with no seed is from before the probes."""
    passed = {
        (row.impl, row.library, row.math_dtype)
        for row in rows
        if row.status == "ok" and row.check_seed is None
    }
    if not (names := [f"{key[0]} ({key[1]})" for key in _MISREAD_A_SLICE if key in passed]):
        return []
    return [
        f"Today's check is stricter than this run's, and calls these wrong: {', '.join(names)}. "
        "They were right on the timed inputs, but misread activations that are a slice of a "
        "wider matrix."
    ]
