"""Faults that a script has shown in a library itself. docs/check.md has the evidence."""

import re
from collections.abc import Iterable

from narrowbench.harness.records.results import Measurement
from narrowbench.reports.analysis.collate import Row

_BLOCKSCALE = "fp8-gemm", "flashinfer/blockscale"
# By operation, implementation, library and probe.
SCRIPTS = {
    ("fp8-gemm", "vllm/cutlass", "vllm 0.26.0", "strided-rows"): "strided_rows.py",
    ("fp8-gemm", "sglang/cutlass", "sgl_kernel 0.4.4", "strided-rows"): "strided_rows.py",
    (*_BLOCKSCALE, "flashinfer 0.6.12", "strided-rows"): "strided_rows.py",
    (*_BLOCKSCALE, "flashinfer 0.7.2", "strided-rows"): "strided_rows.py",
    (*_BLOCKSCALE, "flashinfer 0.7.8", "strided-rows"): "strided_rows.py",
    ("w8a8-gemm", "sglang/cutlass", "sglang 0.5.23", "strided-rows"): "strided_w8a8.py",
    ("silu-quant", "vllm/triton", "vllm 0.36.0", "strided-rows"): "strided_silu.py",
    ("silu-quant", "vllm/unfused", "vllm 0.36.0", "strided-rows"): "strided_silu.py",
    ("int4-gemm", "vllm/humming", "vllm 0.36.0", "long-sums"): "split_sums.py",
    ("moe", "sglang/marlin", "sglang 0.5.23", "cancelling-sums"): "split_sums.py",
    ("moe", "sglang/default", "sglang 0.5.23", "cancelling-sums"): "split_sums.py",
    ("nvfp4-w4a16-gemm", "sglang/marlin", "sglang 0.5.23", "wide-scales"): "small_sums.py",
}
_SLICES = "It is right on contiguous activations, but misreads a slice of a wider matrix."
_MEANINGS = {
    "strided_rows.py": _SLICES,
    "strided_w8a8.py": _SLICES,
    "strided_silu.py": _SLICES,
    "split_sums.py": "It is right on the timed inputs, but adds partial sums in BF16.",
    "small_sums.py": "It is right on the timed inputs, but rounds very small sums to zero.",
}
SCRIPT_FOLDER = "examples/vendor_faults"
_DOUBT = re.compile(r" This adapter is not yet proven .*? the fault may be narrowbench's\.")


def shown_reason(row: Row) -> str | None:
    """The stored reason doubts our own adapter, until a script without it fails alike."""
    reason: str | None = row["reason"]
    if not (reason and (script := _script(row))):
        return reason
    fault, replay, command = _DOUBT.sub("", reason).partition(" To replay")
    return f"{fault} {SCRIPT_FOLDER}/{script} shows it without narrowbench.{replay}{command}"


def doubt_in(reason: str | None) -> str:
    """The sentence that allows that our own adapter is at fault, if it has one."""
    return found[0] if (found := _DOUBT.search(reason or "")) else ""


def meaning(row: Row) -> str | None:
    """Whom a known fault affects, in one sentence."""
    return _MEANINGS[script] if (script := _script(row)) else None


def _script(row: Row) -> str | None:
    key = row["op"], row["impl"], row["library"], row["probe"]
    return SCRIPTS.get(key) if row["status"] == "wrong" else None


def later_faults(rows: Iterable[Measurement]) -> list[str]:
    """A row with no seed is from before the probes."""
    passed = {
        (row.op, row.impl, row.library, "strided-rows")
        for row in rows
        if row.status == "ok" and row.check_seed is None
    }
    if not (names := [f"{key[1]} ({key[2]})" for key in SCRIPTS if key in passed]):
        return []
    return [
        f"Today's check is stricter than this run's, and calls these wrong: {', '.join(names)}. "
        "They were right on the timed inputs, but misread activations that are a slice of a "
        "wider matrix."
    ]
