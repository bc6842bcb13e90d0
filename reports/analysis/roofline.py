"""Set times against the measured ceilings: how near the roofline, and whether possible at all.

Each function takes the right cells of one environment and method, and works on whole columns.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.harness.records.results import Gpu

# What these functions read of a measurement, beside its collated time and rates.
WORK = ["flops", "bytes_moved", "input_bytes", "output_bytes"]
ROOFLINE = ["of_roofline", "ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"]

# A measured copy reaches 87% or more of the memory's peak rate, and a matmul two thirds of its.
_OVER_COPY, _OVER_MATMUL = 1.15, 1.5
# Where the BF16 ceiling stands in for a narrower type, 8-bit tensor cores may still do the work.
_OVER_STAND_IN = 2
_LARGEST_L2 = 128 << 20  # For results that do not give its size.

# GB/s for the memory, and TFLOPS for each type of arithmetic. A ceiling that failed is NaN.
Ceilings = Mapping[str, float]


def roofline(cells: pd.DataFrame, ceilings: Ceilings) -> pd.DataFrame:
    """Give each cell's fraction of the roofline, and the ceiling that binds it.

    That is the one of which it reaches the larger fraction. A cell that lacks a ceiling or a rate
    is left out.
    """
    copy, (dtypes, matmul) = ceilings.get(MEMORY, np.nan), _matmuls(cells, ceilings)
    of_copy, of_matmul = cells["gb_s"] / copy, cells["tflops"] / matmul
    binds = (of_matmul > of_copy).to_numpy()
    columns = [
        np.where(binds, of_matmul, of_copy),
        _either(binds, "matmul", "copy"),
        _either(binds, dtypes, "bf16"),
        np.where(binds, matmul, copy),
        _either(binds, "TFLOPS", "GB/s"),
    ]
    is_known = (of_copy > 0) & (~cells["math_dtype"].astype(bool) | (of_matmul > 0))
    return pd.DataFrame(
        {
            name: pd.Series(own, cells.index, own.dtype)
            for name, own in zip(ROOFLINE, columns, strict=True)
        }
    )[is_known]


def _either(is_first: np.ndarray, first: object, second: object) -> np.ndarray:
    """Choose as `np.where` does, but among objects, so that the cells share their texts."""
    return np.where(is_first, np.array(first, dtype=object), np.array(second, dtype=object))


def beyond_physics(cells: pd.DataFrame, gpu: Gpu, ceilings: Ceilings) -> "pd.Series[str]":
    """Say why a time cannot be right, for the cells that have such a time."""
    most_gb_s = np.fmax(_OVER_COPY * ceilings.get(MEMORY, np.nan), gpu.peak_gb_s or np.nan)
    dtypes, matmul = _matmuls(cells, ceilings)
    most_tflops = _OVER_MATMUL * np.where(dtypes == cells["math_dtype"], 1, _OVER_STAND_IN) * matmul
    moves_too_much = _memory_traffic(cells, gpu) / cells["time_us"] / 1e3 > most_gb_s
    reasons = np.where(
        moves_too_much,
        "faster than its bytes can cross the memory bus",
        "faster than the tensor cores can multiply",
    )
    is_beyond = moves_too_much | (cells["tflops"] > most_tflops)
    return pd.Series(reasons[is_beyond], cells.index[is_beyond])


def _matmuls(
    cells: pd.DataFrame, ceilings: Ceilings
) -> tuple["pd.Series[str]", "pd.Series[float]"]:
    """Give the type and the rate of each cell's matmul ceiling.

    A device with no matmul in a cell's type can only emulate it in BF16.
    """
    dtypes = cells["math_dtype"].where(cells["math_dtype"].isin(list(ceilings)), "bf16")
    return dtypes, dtypes.map(ceilings).astype(float)


def _memory_traffic(cells: pd.DataFrame, gpu: Gpu) -> "pd.Series[float]":
    """Give the least bytes that each call moves to or from memory.

    A cold call reads each input once. Its last writes may stay in their half of L2.
    """
    l2, moved = gpu.l2_bytes or _LARGEST_L2, cells["bytes_moved"].fillna(0)
    # Without the split, a cast reads at least a third. A product may read next to nothing.
    read = cells["input_bytes"].fillna(moved / 3 * (cells["flops"].fillna(0) == 0))
    written = cells["output_bytes"].fillna(0)
    cold = read + (written - l2 / 2).clip(lower=0)
    return cold.where(cells["cache"] == "cold", read + written - 2 * l2)
