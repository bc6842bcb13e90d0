"""The speed and accuracy tables of one section."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd

from narrowbench.harness.records import sketch
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.comparison_rules import OWN
from narrowbench.reports.analysis.sections import Section, geometric_mean, ran_apart
from narrowbench.reports.tables import caveats, figures
from narrowbench.reports.tables.table import Table

_MOST_PAIRED = 24
_THROTTLED = "‡"
_SHARED = "."
_CACHED = "¶"
_APART = "≈"
_PLANNING = "Host time, once in a step for all such layers. It is not in the times above."


def comparison_tables(section: Section, baselines: list[str]) -> list[Table]:
    if section.is_huge:
        return [overview(section, baselines), _accuracy(section)]
    main = [overview(section, baselines), _times(section), _accuracy(section)]
    details = [
        _intervals(section),
        _grid(section, "Planning (µs)", section.grid("plan_us"), caption=_PLANNING),
        _grid(section, "Energy per call (mJ)", 1000 * section.grid("joules")),
        _grid(section, "TFLOPS", section.grid("tflops")),
        _grid(section, "GB/s", section.grid("gb_s"), caption="Operands, scales and output, once."),
        _grid(section, "Fraction of the roofline", section.grid("of_roofline"), figures.fraction),
        *(_speedups(section, baseline) for baseline in baselines),
        *([_pairwise(section)] if 1 < len(section.columns) <= _MOST_PAIRED else []),
        *_launches(section),
        _grid(section, "Kernel error", section.grid("kernel_error"), figures.error),
        _grid(
            section, "calc_diff against the BF16 product", section.grid("calc_diff"), figures.error
        ),
        *(_against_output(section, name) for name in baselines[:1] if name in section.contenders),
    ]
    details = [replace(table, detail=True) for table in details if table.rows]
    return main + details


def overview(section: Section, baselines: list[str]) -> Table:
    times = section.times
    wins = Counter(names[0] for names in section.leaders.values() if len(names) == 1)
    ties = Counter(name for names in section.leaders.values() if len(names) > 1 for name in names)
    ran = times.columns[times.notna().any()]
    shared = times[ran].dropna().index if len(ran) else times.index[:0]
    rates = [section.grid(value).loc[shared] for value in ("time_us", "tflops", "gb_s")]
    planned = section.cells["column"].value_counts()
    rows = [
        [
            column,
            f"{times[column].count()}/{planned[column]}",
            str(wins[column]) + f" + {ties[column]} tied" * bool(ties[column])
            if column in section.choices
            else figures.ABSENT,
            *(figures.figure(geometric_mean(rate[column].dropna())) for rate in rates),
            *(_mean_speedup(section, column, baseline) for baseline in baselines),
        ]
        for column in section.columns
    ]
    headers = ["Implementation", "ok", "Wins", "µs", "TFLOPS", "GB/s"]
    headers += [f"vs {baseline}" for baseline in baselines]
    caption = (
        f"Geometric means. Times and rates cover the shapes that every implementation with a time "
        f"ran ({len(shared)}). A speedup covers those that both sides ran (in brackets)."
    )
    if section.yardsticks:
        caption += " A name with a bracket does other work, and is not ranked here."
    return Table("Summary", headers, rows, range(1, len(headers)), caption)


def _mean_speedup(section: Section, column: str, baseline: str) -> str:
    speedup, count = section.speedup(column, baseline)
    return f"{figures.ratio(speedup)} ({count})" if count else figures.ABSENT


def _grid(
    section: Section,
    title: str,
    values: pd.DataFrame,
    write: Callable[[Any], str] = figures.figure,
    caption: str = "",
    *,
    always: bool = False,
) -> Table:
    """Make a table of values by shape and kernel.

    A cell that is not `ok` shows its status, never a figure.
    """
    statuses = section.grid("status")[values.columns]
    # A cast has no TFLOPS, and a kernel that cannot run has nothing.
    if not (always or (values.notna() & (statuses == "ok")).any(axis=None)):
        return Table(title, [], [])
    # One that supports no shape is in the summary, and under "Not measured".
    values = values.loc[:, (statuses.notna() & (statuses != "unsupported")).any()]
    rows = [
        [
            line,
            *(
                write(value) if status == "ok" else figures.text(status)
                for value, status in zip(line_values, line_statuses, strict=True)
            ),
        ]
        for line, line_values, line_statuses in zip(
            section.lines,
            values.to_numpy().tolist(),
            statuses[values.columns].to_numpy(),
            strict=True,
        )
    ]
    return Table(title, ["Shape", *values.columns], rows, range(1, values.shape[1] + 1), caption)


def _times(section: Section) -> Table:
    table = _grid(section, "Time (µs)", section.times, always=True)
    marks = {
        caveats.MARK: (
            section.grid("caveats").map(lambda names: isinstance(names, tuple) and bool(names)),
            "It has a caveat, which the summary gives.",
        ),
        figures.UNTUNED: (
            section.grid("tuned").isin([False]),
            "No tuned configuration for this GPU.",
        ),
        _THROTTLED: (section.grid("throttled").isin([True]), "The GPU was throttling."),
        _SHARED: (section.grid("other_processes").fillna(0) > 0, "Another process was on the GPU."),
        _CACHED: (
            section.grid("above_peak").isin([True]),
            "Above the memory's peak rate: L2 took part of the traffic.",
        ),
        figures.HOST_BOUND: (
            section.grid("host_bound").isin([True]),
            "The call blocks the host, or its host time or gaps dwarf this time: see the notes.",
        ),
    }
    legend = ["Lead is the runner-up's time over the winner's. Roofline is the winner's fraction."]
    legend.append("Names joined by = are those that the first does not beat beyond the noise.")
    if section.cells["time_low_us"].isna().all():
        legend.append("One round gives no interval, and one process can be 4% off.")
    for mark, (applies, meaning) in marks.items():
        where = (applies & section.times.notna())[table.headers[1:]].to_numpy().nonzero()
        for row, column in zip(*where, strict=True):
            table.rows[row][column + 1] += mark
        if len(where[0]):
            legend.append(f"{mark} {meaning}")
    if section.has_split_shapes:
        legend.append("Rows whose input digests or revisions differ are not compared.")
    own = [name for name in section.contenders if name.startswith(OWN)]
    if own:
        legend.append(f"{own[0]} is this project's own kernel, and is not ranked.")
    rows, has_apart = [], False
    for line, *times in table.rows:
        ranking = section.rankings[line]
        fastest = [section.measured[line][name] for name in ranking[:2]]
        lead = fastest[1]["time_us"] / fastest[0]["time_us"] if len(fastest) > 1 else None
        roofline = figures.fraction(fastest[0]["of_roofline"] if fastest else None)
        best = " = ".join(section.leaders.get(line, [])) or figures.ABSENT
        is_apart = len(fastest) > 1 and ran_apart(*fastest)
        rows.append([line, best, figures.ratio(lead) + _APART * is_apart, roofline, *times])
        has_apart |= is_apart
    if has_apart:
        legend.append(
            f"{_APART} The two ran in separate runs or on separate cards, so a lead under "
            f"{noise.APART:.1%} is a tie."
        )
    headers = ["Shape", "Winner", "Lead", "Roofline", *table.headers[1:]]
    numeric = range(headers.index("Lead"), len(headers))
    return Table(table.title, headers, rows, numeric, " ".join(legend))


def _intervals(section: Section) -> Table:
    spans = section.grid("time_high_us") / section.times - 1
    caption = "The true median lies within this much of the time, with 95% confidence."
    return _grid(section, "Interval (± %)", 100 * spans, caption=caption)


def _speedups(section: Section, baseline: str) -> Table:
    ratios = section.times.rdiv(section.times[baseline], axis="index")
    return _grid(section, f"Speedup over {baseline}", ratios, figures.ratio)


def _pairwise(section: Section) -> Table:
    names = [name for name in section.columns if section.times[name].count()]
    rows = [[row, *(_mean_speedup(section, row, column) for column in names)] for row in names]
    caption = "The row's speedup over the column: a geometric mean, and its number of shapes."
    return Table("Pairwise speedups", ["", *names], rows, range(1, len(names) + 1), caption)


def _launches(section: Section) -> list[Table]:
    if section.cells["host_us"].isna().all():
        return []
    caption = "The CPU's time to launch one call. It is not part of the time above."
    return [
        _grid(section, "Host time per call (µs)", section.grid("host_us"), caption=caption),
        _grid(section, "Kernels per call", section.grid("kernel_count"), figures.text),
    ]


def _accuracy(section: Section) -> Table:
    values = ["kernel_error", "worst_row_error", "worst_element_error", "format_error", "calc_diff"]
    worst = section.cells.groupby("column")[values].max().reindex(section.columns)
    counts = section.cells[section.cells["status"] == "wrong"]["column"].value_counts()
    rows = [
        [column, str(counts.get(column, 0)), *map(figures.error, errors)]
        for column, errors in zip(section.columns, worst.to_numpy(), strict=True)
        if column in counts or pd.notna(errors).any()
    ]
    headers = ["Implementation", "Wrong", "Kernel error", "Worst row", "Worst element"]
    headers += ["Format error", "calc_diff"]
    caption = (
        "The largest value over all shapes. Kernel error is what the implementation adds, and "
        "format error is what quantising costs. calc_diff, against the BF16 product, holds both."
    )
    return Table("Accuracy", headers, rows, range(1, len(headers)), caption)


def _against_output(section: Section, baseline: str) -> Table:
    sketches = section.grid("sketch")[section.contenders].where(section.times.notna())
    distances = pd.DataFrame(
        {
            column: [
                None if pd.isna(own) or pd.isna(other) else sketch.calc_diff(own, other)
                for own, other in zip(sketches[column], sketches[baseline], strict=True)
            ]
            for column in section.contenders
        },
        index=section.lines,
    )
    caption = "Estimated from stored sketches, with a standard error of 9%. Equal outputs give 0."
    title = f"calc_diff against the output of {baseline}"
    return _grid(section, title, distances, figures.error, caption)
