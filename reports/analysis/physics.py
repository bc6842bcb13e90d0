"""The least time that a cell's work can take. A shorter one means that the work was not done."""

from collections.abc import Mapping
from typing import Any

from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.harness.records.results import Gpu, Measurement

# A measured copy reaches 87% or more of the memory's peak rate, and a matmul two thirds of its.
_OVER_COPY, _OVER_MATMUL = 1.15, 1.5
# Where the BF16 ceiling stands in for a narrower type, 8-bit tensor cores may still do the work.
_OVER_STAND_IN = 2
_LARGEST_L2 = 128 << 20  # For results that do not give its size.


def beyond_physics(
    row: Measurement, gpu: Gpu, time_us: float, ceilings: Mapping[str, Mapping[str, Any]]
) -> str | None:
    """Say why the time cannot be right. `ceilings` are the collated ones, by what they bound."""
    copy = ceilings.get(MEMORY, {}).get("gb_s")
    most_gb_s = max(_OVER_COPY * (copy or 0), gpu.peak_gb_s or 0)
    if most_gb_s and _memory_traffic(row, gpu) / time_us / 1e3 > most_gb_s:
        return "faster than its bytes can cross the memory bus"
    is_own = row.math_dtype in ceilings
    matmul = ceilings.get(str(row.math_dtype) if is_own else "bf16", {}).get("tflops")
    most_tflops = _OVER_MATMUL * (1 if is_own else _OVER_STAND_IN) * (matmul or 0)
    if most_tflops and (row.flops or 0) / time_us / 1e6 > most_tflops:
        return "faster than the tensor cores can multiply"
    return None


def _memory_traffic(row: Measurement, gpu: Gpu) -> float:
    """A cold call reads each input once. Its last writes may stay in their half of L2."""
    l2, moved = gpu.l2_bytes or _LARGEST_L2, row.bytes_moved or 0
    # Without the split, a cast reads at least a third. A product may read next to nothing.
    read = moved / 3 * (not row.flops) if row.input_bytes is None else row.input_bytes
    written = 0 if row.output_bytes is None else row.output_bytes
    return read + max(0, written - l2 / 2) if row.cache == "cold" else read + written - 2 * l2
