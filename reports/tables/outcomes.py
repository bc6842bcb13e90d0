"""The tables that span a whole report: what did not run, notes and ceilings."""

import pandas as pd

from narrowbench.reports.analysis.collate import as_ranked
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

# Processes differ by up to 4%, so a wider spread points at the GPU's state.
CEILING_SPREAD = 0.05
_SHAPES_NAMED = 3
_REPLAY = r"\. To replay.*"


def not_run(frame: pd.DataFrame) -> Table:
    frame = as_ranked(frame)
    rows = frame[frame["status"] != "ok"]
    # Each wrong cell has a command of its own. One for each fault is enough.
    faults = rows["reason"].astype("string").str.replace(_REPLAY, "", regex=True).fillna("")
    firsts = rows.groupby(["env", "op", "impl", faults], sort=False)["reason"].transform("first")
    rows = rows.assign(reason=firsts)
    return _grouped("Not measured", rows, {"status": "Status", "reason": "Reason"})


def notes(frame: pd.DataFrame) -> Table:
    return _grouped("Notes", frame[frame["notes"].notna()], {"notes": "Note"})


def _grouped(title: str, frame: pd.DataFrame, shown: dict[str, str]) -> Table:
    keys = ["env", "op", "impl", *shown]
    rows = [
        [*map(figures.text, group.iloc[0][keys]), str(len(group)), _shapes(group)]
        for _, group in frame[[*keys, "shape"]].groupby(keys, sort=False, dropna=False)
    ]
    headers = ["Environment", "Operation", "Implementation", *shown.values(), "Cells", "Shapes"]
    return Table(title, headers, rows, numeric=[len(keys)])


def _shapes(rows: pd.DataFrame) -> str:
    shapes = list(rows["shape"].unique())
    more = f" and {len(shapes) - _SHAPES_NAMED} more" if len(shapes) > _SHAPES_NAMED else ""
    return ", ".join(shapes[:_SHAPES_NAMED]) + more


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
        slow, fast = (rows.sort_values("rate").iloc[index] for index in (0, -1))
        if (spread := fast["rate"] / slow["rate"] - 1) > CEILING_SPREAD:
            warnings.append(
                f"The {fast['op']} ceiling was {spread:.0%} higher in {fast['env']} than in "
                f"{slow['env']}: they may not have seen the {fast['gpu']} in the same state."
            )
        for env, times in zip(rows["env"], rows["round_times"], strict=True):
            if (drift := max(times) / min(times) - 1) > CEILING_SPREAD:
                warnings.append(
                    f"The {fast['op']} ceiling drifted by {drift:.0%} between the rounds of {env}."
                )
    return warnings
