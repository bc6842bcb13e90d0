"""Derive one row of figures for each identity. Every report is made from this frame."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import pandas as pd

from harness.records.cells import DIMENSIONS, case_label, shape_label, variant_label
from harness.records.results import Clocks, Gpu, Measurement, Run, Status
from reports import noise
from reports.load import NOT_REACHED, Results

# The columns of the CSV and the JSON. They are public: add to the end, and never rename.
COLUMNS = [
    *("suite", "op", "case", "m", "n", "k", "env", "impl", "status", "reason", "gpu"),
    *("time_us", "tflops", "gb_s", "of_roofline", "kernel_error", "format_error"),
    *("ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"),
    *("worst_row_error", "worst_element_error", "calc_diff"),
    *("role", "vendor", "library", "tuned", "notes", "kernel_count", "host_us"),
    *("sm_mhz", "throttle_reasons", "timer", "cache", "power", "op_revision", "input_digest"),
    *("rounds", "run", "evidence"),
    *("time_low_us", "time_high_us", "joules", "other_processes"),
]
_PRIVATE = ["shape", "variant", "sketch", "round_times", "throttled", "above_peak"]
_INTEGERS = [*DIMENSIONS, "kernel_count", "sm_mhz", "op_revision", "other_processes"]
_ERRORS = ["kernel_error", "format_error", "worst_row_error", "worst_element_error", "calc_diff"]
_FLOATS = ["time_us", "tflops", "gb_s", "of_roofline", "ceiling_value", "host_us", *_ERRORS]
_FLOATS += ["time_low_us", "time_high_us", "joules"]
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
        identities[row.run, row.key[:-1]].append(row)
    gpus = {item.run: item.gpu for item in results.processes if item.gpu}
    rows = [
        _combine(rounds, results.runs[rounds[0].run], gpus.get(rounds[0].run))
        for rounds in identities.values()
    ]

    # A ceiling that failed is kept, and gives no roofline.
    ceilings: dict[Hashable, dict[str | None, Row]] = defaultdict(dict)
    for combined in rows:
        if combined["role"] == "ceiling" and combined["status"] != "unsupported":
            ceilings[_setting(combined)][_CEILING_DTYPES.get(combined["op"], "")] = combined
    for combined in rows:
        if combined["status"] == "ok":
            combined |= _roofline(combined, ceilings[_setting(combined)])

    frame = pd.DataFrame(rows, columns=[*COLUMNS, *_PRIVATE])
    return frame.astype(dict.fromkeys(_INTEGERS, "Int64") | dict.fromkeys(_FLOATS, "float64"))


def records(frame: pd.DataFrame) -> list[Row]:
    """With None for what is missing."""
    rows: list[Any] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


def _combine(rounds: list[Measurement], run: Run, gpu: Gpu | None) -> Row:
    # An interrupted run keeps the rounds that it finished.
    rounds = [row for row in rounds if row.reason != NOT_REACHED] or rounds[:1]
    # One bad round spoils the cell: its other rounds give no time.
    worst = min(rounds, key=lambda row: (_WORST_FIRST.index(row.status), -(row.kernel_error or 0)))
    settings = {(r.timer, r.cache, r.power, r.op_revision, r.input_digest) for r in rounds}
    if worst.status == "ok" and len(settings) > 1:
        worst = replace(worst, status="error", reason="its rounds differ in inputs or method")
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
    return combined | _speed(rounds, gpu) if worst.status == "ok" else combined


def _speed(rounds: list[Measurement], gpu: Gpu | None) -> Row:
    first = rounds[0]
    round_times = tuple(statistics.median(row.samples_us) for row in rounds)
    time_us = statistics.median(round_times)
    low, high = (len(rounds) > 1 and noise.time_of(round_times).interval()) or (None, None)
    joules = [row.joules for row in rounds if row.joules is not None]
    host_times = [row.host_us for row in rounds if row.host_us is not None]
    states = [state for row in rounds for state in (row.clocks_before, row.clocks_after) if state]
    reasons = {reason for state in states for reason in state.throttle_reasons or []}
    others = [state.other_processes for state in states if state.other_processes is not None]
    gb_s = first.bytes_moved / time_us / 1e3 if first.bytes_moved else None
    peak = gpu and gpu.peak_gb_s
    return {
        "throttled": any(_is_throttled(state, gpu) for state in states),
        "above_peak": bool(first.cache == "cold" and gb_s and peak and gb_s > peak),
        "time_us": time_us,
        "time_low_us": low,
        "time_high_us": high,
        "round_times": round_times,
        "joules": statistics.median(joules) if joules else None,
        "other_processes": max(others, default=None),
        "tflops": first.flops / time_us / 1e6 if first.flops else None,
        "gb_s": gb_s,
        "kernel_count": len(first.kernels) or None,
        "host_us": statistics.median(host_times) if host_times else None,
        "sm_mhz": min((state.sm_mhz for state in states if state.sm_mhz), default=None),
        "throttle_reasons": ", ".join(sorted(reasons)) or None,
    }


def _is_throttled(state: Clocks, gpu: Gpu | None) -> bool:
    """NVML's reasons outlast the throttling, so a measured clock near the top overrules them."""
    top = gpu and gpu.max_sm_mhz
    is_at_top = top and state.measured_mhz and state.measured_mhz >= 0.95 * top
    return bool(state.throttle_reasons) and not is_at_top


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
