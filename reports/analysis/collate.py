"""Derive one row of figures for each identity. Every report is made from this frame."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from narrowbench.harness.records.cases import Parts
from narrowbench.harness.records.caveats import BY_NAME
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.description import MEMORY
from narrowbench.harness.records.reasons import NOT_REACHED, Reason
from narrowbench.harness.records.results import Gpu, Measurement, Status
from narrowbench.reports.analysis import roofline, timings
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import Results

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
    *("unranked", "probe", "caveat", "caveat_names", "reason_code", "plan_us"),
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
    "cards",
    "trace",
    "each_note",
    *("cause", "caveats", "caveats_passed", "lacked_kernel", "needs_compat"),
]
_INTEGERS = [*USUAL_AXES, "kernel_count", "sm_mhz", "op_revision", "other_processes", "rounds"]
_ERRORS = ["kernel_error", "format_error", "worst_row_error", "worst_element_error", "calc_diff"]
_FLOATS = ["time_us", "tflops", "gb_s", "of_roofline", "ceiling_value", "host_us", *_ERRORS]
_FLOATS += ["time_low_us", "time_high_us", "joules", "plan_us"]
UNRANKED = "not ranked"
_WORST_FIRST: list[Status] = ["wrong", "error", "timeout", "unsupported", "ok"]

_COPIED = ["suite", "op", "env", "impl", "status", "reason", "role", "library", "tuned", "run"]
_COPIED += ["timer", "cache", "power", "op_revision", "input_digest", "math_dtype", "evidence"]
_COPIED += [
    "cause",
    "lacked_kernel",
    "needs_compat",
    "probe",
    "residual_sketch",
    *_ERRORS,
    *roofline.WORK,
]
_OF_PARTS = ["label", "shape", "variant", "sizes", "fields", "mode"]
_RENAMED = {"label": "case", "residual_sketch": "sketch"}
_SETTING = ["run", "env", "timer", "cache", "power"]
_BOUNDED = ["role", "cache", "math_dtype", "time_us", "tflops", "gb_s", "unranked", *roofline.WORK]

Row = dict[str, Any]
Columns = dict[str, np.ndarray]


def collate(results: Results) -> pd.DataFrame:
    """Give a frame with one row for each cell.

    Only rounds are combined. The same cell from two runs stays two rows.
    """
    identities: dict[Hashable, list[Measurement]] = defaultdict(list)
    parts: dict[Hashable, Parts] = {}
    for row in results.measurements:
        own = row.parts
        identities[key := (row.run, row.env, row.suite, row.op, row.impl, own.label)].append(row)
        parts[key] = own
    settled = [_settled(rows) if len(rows) > 1 else (rows, rows[0]) for rows in identities.values()]
    cells, speakers = [rows for rows, _ in settled], [worst for _, worst in settled]
    gpus = {item.run: item.gpu for item in results.processes if item.gpu}

    columns = _attributes(speakers, _COPIED) | _attributes(parts.values(), _OF_PARTS)
    columns |= _origins(cells, results) | _timings(cells, columns["status"] == "ok", gpus)
    columns |= _caveats(cells, speakers)
    columns["reason_code"] = _column(cause and cause.code for cause in columns["cause"])
    axes = further_axes(columns["op"])
    for axis in [*USUAL_AXES, *axes]:
        columns[axis] = _column(sizes.get(axis) for sizes in columns["sizes"])
    ceiling_of = {op: describe(op).ceiling for op in set(columns["op"])}
    columns["ceiling_of"] = _column(map(ceiling_of.get, columns["op"]))
    columns |= _against_ceilings(columns, gpus)

    return pd.DataFrame(
        {name: _typed(columns[name], name, axes) for name in [*COLUMNS, *axes, *_PRIVATE]},
        copy=False,
    )


def further_axes(ops: Iterable[str]) -> list[str]:
    axes = dict.fromkeys(axis for op in dict.fromkeys(ops) for axis in describe(op).axes)
    if taken := axes.keys() & {*COLUMNS, *_PRIVATE} - {*USUAL_AXES}:
        raise ReportError(f"an axis cannot be named {min(taken)!r}, which is another column's name")
    return [axis for axis in axes if axis not in USUAL_AXES]


def public_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in _PRIVATE]


def column_values(column: "pd.Series[Any]") -> list[Any]:
    """List a column's values, with None for what is missing."""
    values = column.to_numpy(dtype=object, copy=True)
    values[pd.isna(column.array)] = None
    listed: list[Any] = values.tolist()
    return listed


def records(frame: pd.DataFrame) -> list[Row]:
    names = list(frame.columns)
    columns = (column_values(frame[name]) for name in names)
    return list(map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True))))


def _settled(rounds: list[Measurement]) -> tuple[list[Measurement], Measurement]:
    """Give the rounds that count, and the one that speaks for the cell."""
    # An interrupted run keeps the rounds that it finished.
    rounds = [row for row in rounds if row.cause != NOT_REACHED] or rounds[:1]
    # One bad round spoils the cell: its other rounds give no time.
    worst = min(rounds, key=lambda row: (_WORST_FIRST.index(row.status), -(row.kernel_error or 0)))
    settings = {(r.timer, r.cache, r.power, r.op_revision, r.input_digest) for r in rounds}
    if worst.status == "ok" and len(settings) > 1:
        worst = worst.ended("error", Reason("rounds-differ"))
    return rounds, worst


def _column(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object)


def _columns(rows: Iterable[tuple[Any, ...]], names: Sequence[str]) -> Columns:
    grid = _column(itertools.chain.from_iterable(rows)).reshape(-1, len(names))
    return {_RENAMED.get(name, name): own for name, own in zip(names, grid.T, strict=True)}


def _attributes(items: Iterable[Any], names: list[str]) -> Columns:
    return _columns(map(operator.attrgetter(*names), items), names)


def _typed(values: np.ndarray, name: str, axes: list[str]) -> "pd.Series[Any]":
    if name in _INTEGERS or name in axes:
        # pandas inspects each value that it converts, so it gets only the distinct ones.
        places, distinct = pd.factorize(values)
        return pd.Series(pd.array(distinct, dtype="Int64").take(places, allow_fill=True))
    return pd.Series(values, dtype="float64" if name in _FLOATS else object, copy=False)


def _origins(cells: list[list[Measurement]], results: Results) -> Columns:
    cards = {(item.run, item.process): item.gpu.card for item in results.processes if item.gpu}
    vendors = {
        (r.run, env.name): env.vendor for r in results.runs.values() for env in r.environments
    }

    # Few cells differ in these, and a large report has very many.
    @functools.cache
    def origin(run: str, env: str, processes: tuple[str | None, ...]) -> tuple[Any, ...]:
        used = [cards.get((run, process or "")) for process in processes]
        gpu, vendor = results.runs[run].gpu or "CPU", vendors.get((run, env))
        return gpu, used[0], frozenset(filter(None, used)), vendor, len(processes)

    @functools.cache
    def noted(notes: tuple[str, ...]) -> tuple[Any, ...]:
        each = tuple(dict.fromkeys(notes))
        return "; ".join(each) or None, each

    rows = (
        origin(rounds[0].run, rounds[0].env, tuple([row.process for row in rounds]))
        + noted(tuple([note for row in rounds for note in row.notes]))
        for rounds in cells
    )
    return _columns(rows, ["gpu", "card", "cards", "vendor", "rounds", "notes", "each_note"])


def caveat_text(names: Iterable[str]) -> str:
    """Give a row's caveats as text. One that only a later release knows is just named."""
    return " ".join(f"It {BY_NAME[name].line}" if name in BY_NAME else name for name in names)


def _caveats(cells: list[list[Measurement]], speakers: list[Measurement]) -> Columns:
    """Give the columns of caveats.

    Only a cell's first round has the probes, so its rounds' caveats are joined.
    """

    def of_cell(rounds: list[Measurement], speaker: Measurement) -> tuple[Any, ...]:
        counted = rounds if speaker.status == "ok" else [speaker]
        met = tuple({name: None for row in counted for name in row.caveats})
        passed = tuple({name: None for row in counted for name in row.caveats_passed})
        text = caveat_text(met) if met and speaker.status == "ok" else None
        return met, passed, text, " ".join(met) or None

    names = ["caveats", "caveats_passed", "caveat", "caveat_names"]
    return _columns(map(of_cell, cells, speakers), names)


def _timings(cells: list[list[Measurement]], is_ok: np.ndarray, gpus: dict[str, Gpu]) -> Columns:
    names = [*timings.Speed._fields, *timings.Conditions._fields]

    def timing(rounds: list[Measurement]) -> tuple[Any, ...]:
        gpu = gpus.get(rounds[0].run)
        return timings.speed(rounds, gpu) + timings.conditions(rounds, gpu)

    untimed = (None,) * len(names)
    rows = (timing(rounds) if ok else untimed for rounds, ok in zip(cells, is_ok, strict=True))
    return _columns(rows, names)


def _against_ceilings(columns: Columns, gpus: dict[str, Gpu]) -> Columns:
    """Give the roofline's columns, and why any time is not to be ranked.

    Each environment has its own ceilings. One that failed is kept, and gives no roofline.
    """
    found = {name: np.full(len(columns["op"]), None) for name in roofline.ROOFLINE}
    found["unranked"] = columns["unranked"].copy()
    numbers = ["time_us", "tflops", "gb_s", *roofline.WORK]
    frame = pd.DataFrame(
        {name: columns[name] for name in [*_SETTING, *_BOUNDED, "status", "ceiling_of"]},
        dtype=object,
        copy=False,
    ).astype(dict.fromkeys(numbers, float))
    # Choosing rows copies every column, so those that are of no use here go first.
    is_tried = (columns["role"] == "ceiling") & (columns["status"] != "unsupported")
    for (run, *_), own in frame[is_tried | (columns["status"] == "ok")].groupby(
        _SETTING, sort=False
    ):
        tried = own[own["role"] == "ceiling"]
        rates = tried["gb_s"].where(tried["ceiling_of"] == MEMORY, tried["tflops"])
        ceilings = dict(zip(tried["ceiling_of"], rates, strict=True))
        right = own.loc[own["status"] == "ok", _BOUNDED]
        for name, values in roofline.roofline(right, ceilings).items():
            found[str(name)][values.index] = values
        if gpu := gpus.get(str(run)):
            judged = right[(right["role"] != "ceiling") & right["unranked"].isna()]
            reasons = roofline.beyond_physics(judged, gpu, ceilings)
            found["unranked"][reasons.index] = reasons
    return found


def _as_cause(unranked: str) -> Any:
    return Reason.of("error", message=unranked)


def as_ranked(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each time that is not to be ranked with the reason, for tables and plots."""
    if not (rows := frame["unranked"].notna()).any():
        return frame
    frame = frame.copy()
    frame.loc[rows, "cause"] = frame.loc[rows, "unranked"].map(_as_cause)
    frame.loc[rows, "status"], frame.loc[rows, "reason"] = UNRANKED, frame.loc[rows, "unranked"]
    frame.loc[rows, ["time_us", "time_low_us", "time_high_us", "tflops", "gb_s"]] = float("nan")
    frame.loc[rows, ["of_roofline", "joules"]] = float("nan")
    return frame
