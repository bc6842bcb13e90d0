"""Derive one row of figures for each identity. Every report is made from this frame."""

import itertools
import operator
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.harness.records.results import Clocks, Gpu, Measurement, Run, Status
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.physics import beyond_physics
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import NOT_REACHED, Results

# These axes always have a column. Any other gets one where an operation in the report has it.
USUAL_AXES = ["m", "n", "k"]
# The columns of the CSV and the JSON. They are public: add to the end, and never rename.
COLUMNS = [
    *("suite", "op", "case", *USUAL_AXES, "env", "impl", "status", "reason", "gpu"),
    *("time_us", "tflops", "gb_s", "of_roofline", "kernel_error", "format_error"),
    *("ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"),
    *("worst_row_error", "worst_element_error", "calc_diff"),
    *("role", "vendor", "library", "tuned", "notes", "kernel_count", "host_us"),
    *("sm_mhz", "throttle_reasons", "timer", "cache", "power", "op_revision", "input_digest"),
    *("rounds", "run", "evidence"),
    *("time_low_us", "time_high_us", "joules", "other_processes"),
    *("unranked", "probe"),
]
_PRIVATE = [
    "shape",
    "variant",
    "sizes",
    "fields",
    "mode",
    "ceiling_of",
    "sketch",
    "samples_us",
    "round_times",
    "throttled",
    "above_peak",
    "host_bound",
    "card",
    "trace",
]
_INTEGERS = [*USUAL_AXES, "kernel_count", "sm_mhz", "op_revision", "other_processes", "rounds"]
_ERRORS = ["kernel_error", "format_error", "worst_row_error", "worst_element_error", "calc_diff"]
_FLOATS = ["time_us", "tflops", "gb_s", "of_roofline", "ceiling_value", "host_us", *_ERRORS]
_FLOATS += ["time_low_us", "time_high_us", "joules"]
UNRANKED = "not ranked"
_WORST_FIRST: list[Status] = ["wrong", "error", "timeout", "unsupported", "ok"]

_ROOFLINE = ["of_roofline", "ceiling", "ceiling_dtype", "ceiling_value", "ceiling_unit"]
_COPIED = ["suite", "op", "env", "impl", "status", "reason", "role", "library", "tuned", "run"]
_COPIED += ["timer", "cache", "power", "op_revision", "input_digest", "math_dtype", "evidence"]
_COPIED += ["probe", *_ERRORS]
_copy = operator.attrgetter(*_COPIED)
_cell = operator.attrgetter("run", "env", "suite", "op", "impl")
_setting = operator.itemgetter("run", "env", "timer", "cache", "power")

Row = dict[str, Any]


def collate(results: Results) -> pd.DataFrame:
    """Only rounds are combined. The same cell from two runs stays two rows."""
    identities: dict[Hashable, list[Measurement]] = defaultdict(list)
    for row in results.measurements:
        identities[_cell(row), row.parts.label].append(row)
    gpus = {item.run: item.gpu for item in results.processes if item.gpu}
    cards = {(item.run, item.process): item.gpu.card for item in results.processes if item.gpu}
    vendors = {
        (r.run, env.name): env.vendor for r in results.runs.values() for env in r.environments
    }

    def combine(rounds: list[Measurement]) -> Row:
        run, env = rounds[0].run, rounds[0].env
        combined = _combine(rounds, results.runs[run], gpus.get(run))
        combined["vendor"] = vendors.get((run, env))
        combined["card"] = cards.get((run, rounds[0].process or ""))
        return combined

    # A ceiling that failed is kept, and gives no roofline.
    ceilings: dict[Hashable, dict[str, Row]] = defaultdict(dict)
    for ceiling in (combine(own) for own in identities.values() if own[0].role == "ceiling"):
        if ceiling["status"] != "unsupported":
            ceilings[_setting(ceiling)][ceiling["ceiling_of"]] = ceiling

    axes = further_axes(own[0].op for own in identities.values())
    names, rows = [*COLUMNS, *axes, *_PRIVATE], []
    for rounds in identities.values():
        combined = combine(rounds)
        if combined["status"] == "ok":
            own = ceilings[_setting(combined)]
            combined |= _roofline(combined, own)
            combined["unranked"] = _why_unranked(rounds, gpus.get(rounds[0].run), combined, own)
        rows.append(tuple(map(combined.get, names)))
    frame = pd.DataFrame(rows, columns=names, dtype=object)
    return frame.astype(
        dict.fromkeys([*_INTEGERS, *axes], "Int64") | dict.fromkeys(_FLOATS, "float64")
    )


def further_axes(ops: Iterable[str]) -> list[str]:
    axes = dict.fromkeys(axis for op in dict.fromkeys(ops) for axis in describe(op).axes)
    if taken := axes.keys() & {*COLUMNS, *_PRIVATE} - {*USUAL_AXES}:
        raise ReportError(f"an axis cannot be named {min(taken)!r}, which is another column's name")
    return [axis for axis in axes if axis not in USUAL_AXES]


def public_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in _PRIVATE]


def column_values(column: "pd.Series[Any]") -> list[Any]:
    """With None for what is missing."""
    values = column.to_numpy(dtype=object, copy=True)
    values[pd.isna(column.array)] = None
    listed: list[Any] = values.tolist()
    return listed


def records(frame: pd.DataFrame) -> list[Row]:
    names = list(frame.columns)
    columns = (column_values(frame[name]) for name in names)
    return list(map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True))))


def _combine(rounds: list[Measurement], run: Run, gpu: Gpu | None) -> Row:
    rounds, worst = _settled(rounds) if len(rounds) > 1 else (rounds, rounds[0])
    parts = worst.parts
    combined: Row = dict(zip(_COPIED, _copy(worst), strict=True))
    notes = [note for row in rounds for note in row.notes]
    combined.update(
        parts.sizes,
        case=parts.label,
        shape=parts.shape,
        variant=parts.variant,
        sizes=parts.sizes,
        fields=parts.fields,
        mode=parts.mode,
        ceiling_of=describe(worst.op).ceiling,
        gpu=run.gpu or "CPU",
        notes="; ".join(dict.fromkeys(notes)) if notes else None,
        rounds=len(rounds),
        sketch=worst.residual_sketch,
    )
    if worst.status == "ok":
        combined.update(_speed(rounds, gpu), **_conditions(rounds, gpu))
    return combined


def _median(values: list[float]) -> float:
    """Most lists here hold one value."""
    return values[0] if len(values) == 1 else statistics.median(values)


def _settled(rounds: list[Measurement]) -> tuple[list[Measurement], Measurement]:
    """Give the rounds that count, and the one that speaks for the cell."""
    # An interrupted run keeps the rounds that it finished.
    rounds = [row for row in rounds if row.reason != NOT_REACHED] or rounds[:1]
    # One bad round spoils the cell: its other rounds give no time.
    worst = min(rounds, key=lambda row: (_WORST_FIRST.index(row.status), -(row.kernel_error or 0)))
    settings = {(r.timer, r.cache, r.power, r.op_revision, r.input_digest) for r in rounds}
    if worst.status == "ok" and len(settings) > 1:
        worst = replace(worst, status="error", reason="its rounds differ in inputs or method")
    return rounds, worst


def _speed(rounds: list[Measurement], gpu: Gpu | None) -> Row:
    first = rounds[0]
    round_times, joules, host_times, is_host_bound = [], [], [], False
    for row in rounds:
        round_times.append(_median(row.samples_us))
        if row.joules is not None:
            joules.append(row.joules)
        if row.host_us is not None:
            host_times.append(row.host_us)
        is_host_bound |= bool(row.host_bound)
    time_us = _median(round_times)
    low, high = (len(rounds) > 1 and noise.time_of(round_times).interval()) or (None, None)
    gb_s = first.bytes_moved / time_us / 1e3 if first.bytes_moved else None
    peak = gpu and gpu.peak_gb_s
    return {
        "time_us": time_us,
        "time_low_us": low,
        "time_high_us": high,
        "round_times": round_times,
        "samples_us": [row.samples_us for row in rounds],
        "tflops": first.flops / time_us / 1e6 if first.flops else None,
        "gb_s": gb_s,
        "above_peak": bool(first.cache == "cold" and gb_s and peak and gb_s > peak),
        "joules": _median(joules) if joules else None,
        "host_bound": is_host_bound,
        "trace": first.kernels,
        "kernel_count": len(first.kernels) or None,
        "host_us": _median(host_times) if host_times else None,
    }


def _conditions(rounds: list[Measurement], gpu: Gpu | None) -> Row:
    states = [state for row in rounds for state in (row.clocks_before, row.clocks_after) if state]
    reasons: set[str] = set()
    clocks, others = [], []
    for state in states:
        reasons.update(state.throttle_reasons or ())
        if state.sm_mhz:
            clocks.append(state.sm_mhz)
        if state.other_processes is not None:
            others.append(state.other_processes)
    return {
        "sm_mhz": min(clocks) if clocks else None,
        "other_processes": max(others) if others else None,
        "throttle_reasons": ", ".join(sorted(reasons)) if reasons else None,
        "throttled": bool(reasons) and any(_is_throttled(state, gpu) for state in states),
    }


def _is_throttled(state: Clocks, gpu: Gpu | None) -> bool:
    """NVML's reasons outlast the throttling, so a measured clock near the top overrules them."""
    top = gpu and gpu.max_sm_mhz
    is_at_top = top and state.measured_mhz and state.measured_mhz >= 0.95 * top
    return bool(state.throttle_reasons) and not is_at_top


def _why_unranked(
    rounds: list[Measurement], gpu: Gpu | None, combined: Row, ceilings: dict[str, Row]
) -> str | None:
    stated = next((row.unranked for row in rounds if row.unranked), None)
    if stated or not gpu or rounds[0].role == "ceiling":
        return stated
    return beyond_physics(rounds[0], gpu, combined["time_us"], ceilings)


def as_ranked(frame: pd.DataFrame) -> pd.DataFrame:
    """For tables and plots: a time that is not to be ranked gives way to the reason."""
    if not (rows := frame["unranked"].notna()).any():
        return frame
    frame = frame.copy()
    frame.loc[rows, "status"], frame.loc[rows, "reason"] = UNRANKED, frame.loc[rows, "unranked"]
    frame.loc[rows, ["time_us", "time_low_us", "time_high_us", "tflops", "gb_s"]] = float("nan")
    frame.loc[rows, ["of_roofline", "joules"]] = float("nan")
    return frame


def _roofline(row: Row, ceilings: dict[str, Row]) -> Row:
    """The ceiling that binds is the one of which the row reaches the larger fraction."""
    needed = [("copy", "bf16", "gb_s", "GB/s", ceilings.get(MEMORY))]
    if dtype := row["math_dtype"]:
        # A device with no matmul in this type can only emulate it in BF16.
        dtype = dtype if dtype in ceilings else "bf16"
        needed.append(("matmul", dtype, "tflops", "TFLOPS", ceilings.get(dtype)))
    binding: tuple[Any, ...] = (0,)
    for name, dtype, rate, unit, ceiling in needed:
        if not (ceiling and ceiling.get(rate) and row[rate]):
            return {}
        if (fraction := row[rate] / ceiling[rate]) > binding[0]:
            binding = fraction, name, dtype, ceiling[rate], unit
    return dict(zip(_ROOFLINE, binding, strict=False))
