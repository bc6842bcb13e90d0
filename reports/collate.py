"""Derive one row of figures for each identity. Every report is made from this frame."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import pandas as pd

from harness.records.cells import DIMENSIONS, case_label, shape_label, variant_label
from harness.records.results import Measurement, Run, Status
from reports.load import Results

# The columns of the CSV and the JSON. They are public: add to the end, and never rename.
COLUMNS = [
    *("suite", "op", "case", "m", "n", "k", "env", "impl", "status", "reason", "gpu"),
    *("time_us", "tflops", "gb_s", "of_roofline", "kernel_error", "format_error"),
    *("ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"),
    *("worst_row_error", "worst_element_error", "calc_diff"),
    *("role", "vendor", "library", "tuned", "notes", "kernel_count", "host_us"),
    *("sm_mhz", "throttle_reasons", "timer", "cache", "power", "op_revision", "input_digest"),
    *("rounds", "run", "evidence"),
]
_INTEGERS = [*DIMENSIONS, "kernel_count", "sm_mhz", "op_revision"]
_ERRORS = ["kernel_error", "format_error", "worst_row_error", "worst_element_error", "calc_diff"]
_FLOATS = ["time_us", "tflops", "gb_s", "of_roofline", "ceiling_value", "host_us", *_ERRORS]
_WORST_FIRST: list[Status] = ["wrong", "error", "timeout", "unsupported", "ok"]
_CEILING_DTYPES = {
    "copy": None,
    "bf16-gemm": "bf16",
    "fp8-unscaled-gemm": "fp8",
    "nvfp4-gemm": "fp4",
}

Row = dict[str, Any]


def collate(results: Results) -> pd.DataFrame:
    """Only rounds are combined. The same cell from two runs stays two rows."""
    identities: dict[Hashable, list[Measurement]] = defaultdict(list)
    for row in results.measurements:
        cell = row.run, row.env, row.suite, row.op, case_label(row.case), row.impl
        method = row.timer, row.cache, row.power, row.op_revision, row.input_digest
        identities[cell, method].append(row)
    rows = [_combine(rounds, results.runs[rounds[0].run]) for rounds in identities.values()]

    # A ceiling that failed is kept, and gives no roofline.
    ceilings: dict[Hashable, dict[str | None, Row]] = defaultdict(dict)
    for combined in rows:
        if combined["role"] == "ceiling" and combined["status"] != "unsupported":
            ceilings[_setting(combined)][_CEILING_DTYPES.get(combined["op"], "")] = combined
    for combined in rows:
        if combined["status"] == "ok":
            combined |= _roofline(combined, ceilings[_setting(combined)])

    frame = pd.DataFrame(rows, columns=[*COLUMNS, "shape", "variant", "sketch"])
    return frame.astype(dict.fromkeys(_INTEGERS, "Int64") | dict.fromkeys(_FLOATS, "float64"))


def _combine(rounds: list[Measurement], run: Run) -> Row:
    # One bad round spoils the cell: its other rounds give no time.
    worst = min(rounds, key=lambda row: _WORST_FIRST.index(row.status))
    copied = ["suite", "op", "env", "impl", "status", "reason", "role", "library", "tuned", "run"]
    copied += ["timer", "cache", "power", "op_revision", "input_digest", "math_dtype", "evidence"]
    copied += _ERRORS
    combined: Row = {name: getattr(worst, name) for name in copied}
    combined |= {name: worst.case.get(name) for name in DIMENSIONS}
    combined |= {
        "case": case_label(worst.case),
        "shape": shape_label(worst.case),
        "variant": variant_label(worst.case),
        "gpu": run.gpu or "CPU",
        "vendor": next((env.vendor for env in run.environments if env.name == worst.env), None),
        "notes": "; ".join(dict.fromkeys(note for row in rounds for note in row.notes)) or None,
        "rounds": len(rounds),
        "sketch": worst.residual_sketch,
    }
    return combined | _speed(rounds) if worst.status == "ok" else combined


def _speed(rounds: list[Measurement]) -> Row:
    first = rounds[0]
    time_us = statistics.median(statistics.median(row.samples_us) for row in rounds)
    host_times = [row.host_us for row in rounds if row.host_us is not None]
    states = [state for row in rounds for state in (row.clocks_before, row.clocks_after) if state]
    reasons = {reason for state in states for reason in state.throttle_reasons or []}
    return {
        "time_us": time_us,
        "tflops": first.flops / time_us / 1e6 if first.flops else None,
        "gb_s": first.bytes_moved / time_us / 1e3 if first.bytes_moved else None,
        "kernel_count": len(first.kernels) or None,
        "host_us": statistics.median(host_times) if host_times else None,
        "sm_mhz": min((state.sm_mhz for state in states if state.sm_mhz), default=None),
        "throttle_reasons": ", ".join(sorted(reasons)) or None,
    }


def _setting(row: Row) -> Hashable:
    return tuple(row[name] for name in ("run", "env", "timer", "cache", "power"))


def _roofline(row: Row, ceilings: dict[str | None, Row]) -> Row:
    """The ceiling that binds is the one of which the row reaches the larger fraction."""
    needed = [("copy", "bf16", "gb_s", "GB/s", ceilings.get(None))]
    if dtype := row["math_dtype"]:
        # A device with no matmul in this type can only emulate it in BF16.
        dtype = dtype if dtype in ceilings else "bf16"
        needed.append(("matmul", dtype, "tflops", "TFLOPS", ceilings.get(dtype)))
    bounds = []
    for name, dtype, rate, unit, ceiling in needed:
        if not (ceiling and ceiling.get(rate) and row[rate]):
            return {}
        bounds.append(
            {
                "of_roofline": row[rate] / ceiling[rate],
                "ceiling": name,
                "ceiling_dtype": dtype,
                "ceiling_value": ceiling[rate],
                "ceiling_unit": unit,
            }
        )
    return max(bounds, key=lambda bound: bound["of_roofline"])
