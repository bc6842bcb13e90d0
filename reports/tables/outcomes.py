"""The tables that span a whole report: what did not run, notes and ceilings."""

import operator
import re
from collections import defaultdict

import numpy as np
import pandas as pd

from narrowbench.reports.analysis.collate import Row, as_ranked, column_values
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.known_faults import shown_reason
from narrowbench.reports.tables.table import Table

# Processes differ by up to 4%, so a wider spread points at the GPU's state.
CEILING_SPREAD = 0.05
_MOST_NAMED = 3
# What sets apart the cells that share a fault.
_PARTICULARS = re.compile(r"\. To replay.*|; it is \d+$")
# The GPU could run these, so a reader may have a faster kernel than any in the report.
_OF_THE_HOST = re.compile("needs a newer driver|has not prebuilt")
_KERNEL = ["env", "op", "impl"]
_kernel = operator.itemgetter(*_KERNEL)


def not_run(frame: pd.DataFrame) -> Table:
    """A line for each kernel and reason."""
    rows = _without_time(frame)
    firsts: dict[tuple[str, ...], str | None] = {}
    # Each wrong cell has a command of its own. One for each fault is enough.
    for row in rows:
        row["reason"] = firsts.setdefault((*_kernel(row), _fault(row["reason"])), row["reason"])
    shown = {"status": "Status", "reason": "Reason"}
    return _grouped("Not measured, by kernel", frame, rows, shown)


def by_reason(frame: pd.DataFrame) -> Table:
    """Failures come first, a line for each kernel. What is unsupported has one for each reason."""
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in _without_time(frame):
        kernel = () if row["status"] == "unsupported" else _kernel(row)
        groups[row["status"], _fault(row["reason"]), *kernel].append(row)
    lines = []
    for (status, fault, *_), rows in sorted(
        groups.items(), key=lambda item: (_place(*item[0][:2]), -_count(item[1]))
    ):
        is_general = status == "unsupported" and len({row["reason"] for row in rows}) > 1
        reason = fault if is_general else figures.text(rows[0]["reason"])
        named = (_named(rows, column) for column in ("impl", "op", "env"))
        lines.append([status, str(_count(rows)), reason, *named])
    headers = ["Status", "Cells", "Reason", "Implementation", "Operation", "Environment"]
    return Table("Not measured", headers, lines, numeric=[1])


def _place(status: str, fault: str) -> int:
    if status != "unsupported":
        return 0
    return 1 if _OF_THE_HOST.search(fault) else 2


def notes(frame: pd.DataFrame) -> Table:
    """A line for each kernel and note, however the notes combine in its cells."""
    noted = _alike(frame, frame["notes"].notna(), [*_KERNEL, "each_note"])
    rows = [row | {"note": note} for row in noted for note in row["each_note"]]
    return _grouped("Notes", frame, rows, {"note": "Note"})


def _without_time(frame: pd.DataFrame) -> list[Row]:
    frame = as_ranked(frame)
    rows = _alike(
        frame, frame["status"] != "ok", [*_KERNEL, "status", "reason", "library", "probe"]
    )
    for row in rows:
        if row["probe"]:
            row["reason"] = shown_reason(row)
    return rows


def _alike(frame: pd.DataFrame, is_wanted: "pd.Series[bool]", columns: list[str]) -> list[Row]:
    """One row for all the cells that agree in these columns, with their `places` in the frame."""
    wanted = frame.loc[is_wanted, columns]
    keys = zip(*(column_values(wanted[name]) for name in columns), strict=True)
    places = defaultdict(list)
    for place, key in zip(np.flatnonzero(is_wanted).tolist(), keys, strict=True):
        places[key].append(place)
    return [dict(zip(columns, key, strict=True), places=own) for key, own in places.items()]


def _count(rows: list[Row]) -> int:
    return sum(len(row["places"]) for row in rows)


def _fault(reason: str | None) -> str:
    return _PARTICULARS.sub("", reason or "")


def _grouped(title: str, frame: pd.DataFrame, rows: list[Row], shown: dict[str, str]) -> Table:
    groups, key_of = defaultdict(list), operator.itemgetter(*_KERNEL, *shown)
    for row in rows:
        groups[key_of(row)].append(row)
    lines = [
        [*map(figures.text, key), str(_count(own)), _shapes(frame, own)]
        for key, own in groups.items()
    ]
    headers = ["Environment", "Operation", "Implementation", *shown.values(), "Cells", "Shapes"]
    return Table(title, headers, lines, numeric=[len(headers) - 2])


def _shapes(frame: pd.DataFrame, rows: list[Row]) -> str:
    places = sorted(place for row in rows for place in row["places"])
    return figures.some(list(dict.fromkeys(frame["shape"].to_numpy()[places])), _MOST_NAMED)


def _named(rows: list[Row], column: str) -> str:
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
