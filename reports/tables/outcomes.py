"""The tables that span a whole report: what did not run, notes and ceilings."""

import operator
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import pandas as pd

from narrowbench.harness.records.reasons import OF_THE_HOST, OTHER_GPU, Reason
from narrowbench.reports.analysis.collate import Row, as_ranked, column_values
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

# Processes differ by up to 4%, so a wider spread points at the GPU's state.
CEILING_SPREAD = 0.05
_MOST_NAMED = 3
_KERNEL = ["env", "op", "impl"]
_kernel = operator.itemgetter(*_KERNEL)


def not_run(frame: pd.DataFrame) -> Table:
    """List each kernel and reason, but for the kernels of other GPUs."""
    rows = without_time(frame)
    firsts: dict[Hashable, str] = {}
    # Each wrong cell has a command of its own. One for each fault is enough.
    for row in rows:
        row["reason"] = firsts.setdefault((*_kernel(row), _kind(row)), _sentence(row["cause"]))
    shown = {"status": "Status", "reason": "Reason"}
    return _grouped("Not measured, by kernel", frame, rows, shown)


def unsupported(frame: pd.DataFrame) -> Table:
    """List each reason once. Those that only the host is to blame for come first."""
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in (row for row in without_time(frame) if row["status"] == "unsupported"):
        groups[_kind(row)].append(row)
    lines = []
    for rows in sorted(
        groups.values(), key=lambda own: (not _is_of_host(own[0]), -cell_count(own))
    ):
        cause = rows[0]["cause"]
        if cause and (found := _found(rows))[1:]:
            cause = cause.adding(found=figures.some(found, _MOST_NAMED))
        named = (named_in(rows, column) for column in ("impl", "op", "env"))
        lines.append([str(cell_count(rows)), _sentence(cause), *named])
    headers = ["Cells", "Reason", "Implementation", "Operation", "Environment"]
    return Table("Unsupported", headers, lines, numeric=[0])


def _is_of_host(row: Row) -> bool:
    return bool(row["cause"] and row["cause"].code in OF_THE_HOST)


def _found(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(str(row["cause"].fields.get("found")) for row in rows))


def is_for_other_gpus(frame: pd.DataFrame) -> "pd.Series[bool]":
    causes = (cause is not None and cause.code in OTHER_GPU for cause in frame["cause"].tolist())
    return pd.Series(list(causes), frame.index, dtype=bool)


def notes(frame: pd.DataFrame) -> Table:
    """Make a table with a line for each kernel and note, however the notes combine in its cells."""
    noted = _alike(frame, frame["notes"].notna(), [*_KERNEL, "each_note"])
    rows = [row | {"note": note} for row in noted for note in row["each_note"]]
    return _grouped("Notes", frame, rows, {"note": "Note"})


def without_time(frame: pd.DataFrame) -> list[Row]:
    """Give a row for each kernel and cause, but for the kernels of other GPUs."""
    frame = as_ranked(frame)
    is_listed = (frame["status"] != "ok") & ~is_for_other_gpus(frame)
    return _alike(frame, is_listed, [*_KERNEL, "status", "cause", "probe", "caveats"])


def _alike(frame: pd.DataFrame, is_wanted: "pd.Series[bool]", columns: list[str]) -> list[Row]:
    """Give one row for all cells that agree in these columns, with their `places` in the frame."""
    wanted = frame.loc[is_wanted, columns]
    keys = zip(*(column_values(wanted[name]) for name in columns), strict=True)
    places = defaultdict(list)
    for place, key in zip(np.flatnonzero(is_wanted).tolist(), keys, strict=True):
        places[key].append(place)
    return [dict(zip(columns, key, strict=True), places=own) for key, own in places.items()]


def cell_count(rows: list[Row]) -> int:
    return sum(len(row["places"]) for row in rows)


def _kind(row: Row) -> Hashable:
    """Give what the cells share that have one fault, or one unmet need."""
    cause: Reason | None = row["cause"]
    return row["status"], cause and cause.without("replay", "replay_in", "found")


def _sentence(cause: Reason | None) -> str:
    return figures.text(cause and str(cause))


def _grouped(title: str, frame: pd.DataFrame, rows: list[Row], shown: dict[str, str]) -> Table:
    groups, key_of = defaultdict(list), operator.itemgetter(*_KERNEL, *shown)
    for row in rows:
        groups[key_of(row)].append(row)
    lines = [
        [*map(figures.text, key), str(cell_count(own)), _shapes(frame, own)]
        for key, own in groups.items()
    ]
    headers = ["Environment", "Operation", "Implementation", *shown.values(), "Cells", "Shapes"]
    return Table(title, headers, lines, numeric=[len(headers) - 2])


def _shapes(frame: pd.DataFrame, rows: list[Row]) -> str:
    places = sorted(place for row in rows for place in row["places"])
    return figures.some(list(dict.fromkeys(frame["shape"].to_numpy()[places])), _MOST_NAMED)


def named_in(rows: list[Row], column: str) -> str:
    return figures.some(list(dict.fromkeys(row[column] for row in rows)), _MOST_NAMED)


def _measured_ceilings(frame: pd.DataFrame) -> pd.DataFrame:
    rows = frame[(frame["role"] == "ceiling") & (frame["status"] == "ok")]
    return rows.assign(rate=rows["tflops"].fillna(rows["gb_s"]))


def ceilings(frame: pd.DataFrame) -> Table:
    rows = [
        [
            row["op"],
            row["shape"],
            row["gpu"],
            row["env"],
            f"{figures.figure(row['rate'])} {'GB/s' if pd.isna(row['tflops']) else 'TFLOPS'}",
            figures.text(row["sm_mhz"]),
            figures.text(row["throttle_reasons"]),
        ]
        for _, group in _measured_ceilings(frame).groupby("op", sort=False)
        for _, row in group.iterrows()
    ]
    headers = ["Ceiling", "Shape", "Device", "Environment", "Rate", "SM MHz", "Throttling"]
    caption = "Each environment measures its own. Equal rates show that they saw the same state."
    return Table("Ceilings", headers, rows, (4, 5), caption)


def ceiling_warnings(frame: pd.DataFrame) -> list[str]:
    warnings = []
    for _, rows in _measured_ceilings(frame).groupby([*SETTING, "op", "case"], sort=False):
        # Several runs of one environment each have their own.
        envs, with_run = rows["env"], rows["env"] + " (run " + rows["run"] + ")"
        named = rows.assign(env=envs.mask(envs.duplicated(keep=False), with_run))
        slow, fast = (named.sort_values("rate").iloc[index] for index in (0, -1))
        if (spread := fast["rate"] / slow["rate"] - 1) > CEILING_SPREAD:
            warnings.append(
                f"The {fast['op']} ceiling was {spread:.0%} higher in {fast['env']} than in "
                f"{slow['env']}: they may not have seen the {fast['gpu']} in the same state."
            )
        for env, times in zip(named["env"], rows["round_times"], strict=True):
            if (drift := max(times) / min(times) - 1) > CEILING_SPREAD:
                warnings.append(
                    f"The {fast['op']} ceiling drifted by {drift:.0%} between the rounds of {env}."
                )
    return warnings
