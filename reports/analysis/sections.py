"""Group rows that may be compared: the same GPU model, method, operation and inputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from narrowbench.harness.records.cases import fields_text
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.description import Description
from narrowbench.reports.analysis.collate import UNRANKED, Row, as_ranked, records
from narrowbench.reports.analysis.comparison_rules import Outcome, between, competes

SETTING = ["gpu", "timer", "cache", "power"]
JUDGED = ["ok", "wrong", UNRANKED]
_MOST_DETAILED_CELLS = 5000
_WORK = ["suite", "op", "variant"]
# The columns of `Section.measured`, and then the rest of `Section.cells`.
_LISTED = ["op", "case", "mode", "sizes", "input_digest", "run", "env", "impl", "time_us"]
_LISTED += ["round_times", "tflops", "gb_s", "of_roofline", "kernel_error", "format_error"]
_LISTED += ["card", "trace", "caveats", "tuned", "host_bound"]
_SHOWN = [
    *_LISTED,
    *SETTING,
    "suite",
    "variant",
    "fields",
    "shape",
    "op_revision",
    "vendor",
    "role",
    "status",
]
_SHOWN += ["time_low_us", "time_high_us", "joules", "host_us", "kernel_count", "throttled"]
_SHOWN += ["other_processes", "above_peak", "worst_row_error", "worst_element_error", "calc_diff"]
_SHOWN += ["sketch", "plan_us"]


@dataclass(frozen=True)
class Yardstick:
    name: str  # Such as BF16.
    columns: tuple[str, ...]  # Each engine may have its own. On each line, the fastest counts.

    @property
    def column(self) -> str:
        """Give its key in a line of `Section.latest`."""
        return self.name if self.columns[1:] else self.columns[0]


@dataclass(frozen=True)
class Section:
    """A grid with a line for each shape and a column for each implementation."""

    title: str
    setting: str
    cells: pd.DataFrame  # Collated rows, with their "line" and "column".
    contenders: list[str]
    yardsticks: list[str]  # Other work, which is shown but not ranked.
    name: str = ""  # As short as the report's other sections allow.

    @cached_property
    def first(self) -> Row:
        """Give one contender's row, for what they all share."""
        return records(self.cells[:1])[0]

    @property
    def operation(self) -> Description:
        return describe(self.first["op"])

    @property
    def has_kv_cache(self) -> bool:
        return "kv_format" in self.operation.fields

    @property
    def is_unquantised(self) -> bool:
        return bool({("format", "bf16"), ("kv_format", "bf16")} & set(self.first["fields"]))

    @property
    def is_main(self) -> bool:
        return bool(self.first["op"] == self.first["suite"])

    @property
    def is_huge(self) -> bool:
        """Tell whether it is too large to show each shape.

        GitHub shows no file past half a megabyte.
        """
        return len(self.cells) > _MOST_DETAILED_CELLS

    @cached_property
    def yardstick(self) -> Yardstick | None:
        """Give the work that findings and sums are set against."""
        pairs = self.cells[["column", "op"]].drop_duplicates().itertuples(index=False)
        names = {
            column: name
            for column, op in pairs
            if column in self.yardsticks and (name := describe(op).yardstick)
        }
        if not (first := next(iter(names.values()), None)):
            return None
        return Yardstick(first, tuple(column for column in names if names[column] == first))

    @property
    def columns(self) -> list[str]:
        return self.contenders + self.yardsticks

    @cached_property
    def impls(self) -> dict[str, str]:
        """Give the implementation of each column."""
        impls = dict(zip(self.cells["column"].tolist(), self.cells["impl"].tolist(), strict=True))
        return {self.yardstick.column: self.yardstick.name} | impls if self.yardstick else impls

    @cached_property
    def choices(self) -> list[str]:
        """Give the contenders that findings are about: neither our own kernels nor emulations."""
        return [name for name in self.contenders if competes(self.impls[name])]

    @cached_property
    def breadth(self) -> int:
        """Count the choices that have a time."""
        return len({name for line in self.latest.values() for name in line} & {*self.choices})

    @cached_property
    def wrong(self) -> set[str]:
        """Give the columns that had a wrong result on any line."""
        return set(self.cells["column"][self.cells["status"] == "wrong"])

    @cached_property
    def with_caveats(self) -> set[str]:
        """Give the columns that have a caveat on any line."""
        return {n for rows in self.measured.values() for n, row in rows.items() if row["caveats"]}

    @cached_property
    def lines(self) -> list[str]:
        return list(self.cells["line"].unique())

    @cached_property
    def sides(self) -> set[tuple[int | str | None, ...]]:
        """Give each line's sizes, without the first."""
        sizes = self.cells["sizes"][~self.cells["line"].duplicated().to_numpy()]
        axes = self.operation.axes[1:]
        return {tuple(map(own.get, axes)) for own in sizes.tolist()}

    @cached_property
    def times(self) -> pd.DataFrame:
        return self.grid("time_us")

    @cached_property
    def has_split_shapes(self) -> bool:
        return len(self.lines) > self.cells["shape"].nunique()

    @cached_property
    def _places(self) -> tuple[pd.Index, pd.Index, tuple[np.ndarray, np.ndarray]]:
        lines, columns = pd.Index(self.lines, name="line"), pd.Index(self.columns, name="column")
        own = pd.Index(self.cells["line"]), pd.Index(self.cells["column"])
        places = lines.get_indexer(own[0]), columns.get_indexer(own[1])
        if len(pd.unique(places[0] * len(columns) + places[1])) < len(self.cells):
            raise ValueError(f"{self.title} has two cells in one place")
        return lines, columns, places

    def grid(self, value: str) -> pd.DataFrame:
        lines, columns, places = self._places
        kind = float if self.cells[value].dtype == float else object
        grid = np.full((len(lines), len(columns)), np.nan, dtype=kind)
        grid[places] = self.cells[value].to_numpy(dtype=kind, na_value=np.nan)
        return pd.DataFrame(grid, lines, columns, dtype=kind)

    @cached_property
    def measured(self) -> dict[str, dict[str, Row]]:
        """Give the cells that have a time, by line and then by column."""
        lines: dict[str, dict[str, Row]] = {line: {} for line in self.lines}
        for row in records(
            self.cells.loc[self.cells["status"] == "ok", ["line", "column", *_LISTED]]
        ):
            lines[row["line"]][row["column"]] = row
        return lines

    @cached_property
    def latest(self) -> dict[str, dict[str, Row]]:
        """Give `measured` as findings take it, without what a later run judged again.

        Of several yardsticks, each line names its fastest.
        """
        lines, yardstick = self._not_judged_again(), self.yardstick
        if not yardstick or yardstick.column in self.yardsticks:
            return lines
        fastest = {line: ranking(rows, yardstick.columns)[:1] for line, rows in lines.items()}
        return lines | {
            line: lines[line] | {yardstick.column: lines[line][names[0]]}
            for line, names in fastest.items()
            if names
        }

    def _not_judged_again(self) -> dict[str, dict[str, Row]]:
        """Give `measured` without what a later run judged again. No kernel competes with itself."""
        if self.cells["run"].nunique() < 2:
            return self.measured
        judged = self.cells[self.cells["status"].isin(JUDGED)]
        earlier = judged[judged.duplicated(["line", "op", "env", "impl"], keep="last")]
        gone = set(zip(earlier["line"], earlier["column"], strict=True))
        return {
            line: {name: row for name, row in rows.items() if (line, name) not in gone}
            for line, rows in self.measured.items()
        }

    @cached_property
    def rankings(self) -> dict[str, list[str]]:
        """Give, for each line, the choices that were right, fastest first."""
        return {line: ranking(rows, self.choices) for line, rows in self.latest.items()}

    @cached_property
    def leaders(self) -> dict[str, list[str]]:
        """Give, for each line that has a choice, the fastest and those that it does not beat."""
        rankings = self.rankings.items()
        return {line: leading(self.latest[line], names) for line, names in rankings if names}

    def speedup(self, column: str, baseline: str) -> tuple[float, int]:
        """Give the geometric mean speedup over the lines that both ran, and the number of those."""
        ratios = (self.times[baseline] / self.times[column]).dropna()
        return geometric_mean(ratios), len(ratios)


def ran_apart(first: Row, other: Row) -> bool:
    return bool(first["run"] != other["run"] or first["card"] != other["card"])


def ranking(rows: dict[str, Row], names: Sequence[str]) -> list[str]:
    times = {name: rows[name]["time_us"] for name in names if name in rows}
    return sorted(times, key=times.__getitem__)


def leading(rows: dict[str, Row], ranked: list[str]) -> list[str]:
    leaders = ranked[:1]
    for name in ranked[1:]:
        first, other = rows[ranked[0]], rows[name]
        times = first["round_times"], other["round_times"]
        if between(*times, is_apart=ran_apart(first, other)) is not Outcome.FASTER:
            leaders.append(name)
    return leaders


def geometric_mean(values: "pd.Series[float] | Sequence[float]") -> float:
    return float(np.exp(np.log(values).mean())) if len(values) else float("nan")


def split_sections(frame: pd.DataFrame) -> list[Section]:
    sections, frame = [], as_ranked(frame)
    # Choosing rows copies every column, so it is done on the few that choose.
    keys = frame.loc[frame["role"] != "ceiling", [*SETTING, *_WORK, "role", "shape", "fields"]]
    for _, rows in keys.groupby([*SETTING, "suite"], sort=False):
        yardsticks = rows[rows["role"] == "yardstick"]
        used = pd.Series(False, index=yardsticks.index)
        rivals = rows[rows["role"] == "contender"]
        for (suite, op, _), contenders in rivals.groupby(_WORK, sort=False):
            fits = _fitting(yardsticks, contenders)
            # A suite's other operations have their own tables, and also stand beside its main one.
            others = rivals[(rivals["op"] != op) & (op == suite)]
            beside = pd.concat([others[_fitting(others, contenders)], yardsticks[fits]])
            sections.append(
                _section(*(frame.loc[part.index, _SHOWN] for part in (contenders, beside)))
            )
            used |= fits
        # With nothing to stand beside, a yardstick is shown as the operation that it is.
        for _, alone in yardsticks[~used].groupby(_WORK, sort=False):
            sections.append(_section(frame.loc[alone.index, _SHOWN], frame[_SHOWN][:0]))
    return [replace(section, name=_short_name(section, sections)) for section in sections]


def _short_name(section: Section, sections: list[Section]) -> str:
    """Name a section by its operation, and by what sets it apart."""
    first = section.first
    siblings = [s.first["fields"] for s in sections if s.first["op"] == first["op"]]
    fields = fields_text(f for f in first["fields"] if not all(f in other for other in siblings))
    fields += [
        first[name] for name in SETTING if any(s.first[name] != first[name] for s in sections)
    ]
    return f"{first['op']} ({', '.join(fields)})" if fields else str(first["op"])


def _fitting(yardsticks: pd.DataFrame, contenders: pd.DataFrame) -> "pd.Series[bool]":
    fields = set(contenders["fields"].iloc[0])
    agrees = yardsticks["fields"].map(fields.issuperset)
    fits = agrees.astype(bool) & yardsticks["shape"].isin(contenders["shape"])
    # One that names fewer fields is there for another variant.
    named = yardsticks["fields"].map(len).where(fits, 0)
    return fits & (named == named.groupby([yardsticks["op"], yardsticks["shape"]]).transform("max"))


def _section(contenders: pd.DataFrame, yardsticks: pd.DataFrame) -> Section:
    first = contenders.iloc[0]
    contenders = contenders.assign(line=_line_labels(contenders), column=_column_labels(contenders))
    lines = contenders[["shape", "line"]].drop_duplicates()
    kinds = yardsticks["op"].where(yardsticks["role"] != "yardstick", "yardstick").astype("string")
    yardsticks = yardsticks.assign(column=_column_labels(yardsticks) + " (" + kinds + ")")
    yardsticks = yardsticks.merge(lines, on="shape")
    return Section(
        title=f"{first['op']} on {first['gpu']}: {first['variant']}",
        setting=f"Timer: {first['timer']}. Cache: {first['cache']}. Power: {first['power']}.",
        cells=pd.concat([part for part in (contenders, yardsticks) if len(part)]),
        contenders=list(contenders["column"].unique()),
        yardsticks=list(yardsticks["column"].unique()),
    )


def _line_labels(rows: pd.DataFrame) -> "pd.Series[str]":
    """Label each row's line.

    A shape whose rows saw different inputs gets a line for each set of inputs.
    """
    shapes, names = rows["shape"].astype("string"), ["input_digest", "op_revision"]
    if rows[["shape", *names]].dropna().drop_duplicates()["shape"].is_unique:
        return shapes
    inputs = rows["input_digest"].astype("string") + " r" + rows["op_revision"].astype("string")
    by_shape = inputs.groupby(rows["shape"])
    # A row that never got its inputs has no time either, so any line will do for it.
    inputs = inputs.fillna(by_shape.transform("first"))
    return shapes.where(by_shape.transform("nunique") <= 1, shapes + " (inputs " + inputs + ")")


def _column_labels(rows: pd.DataFrame) -> "pd.Series[str]":
    """Name the environment and the run only where the implementation alone is ambiguous."""
    kernels = list(zip(rows["impl"].tolist(), rows["env"].tolist(), strict=True))
    homes = Counter(impl for impl, _ in set(kernels))
    names = {(impl, env): impl + f"@{env}" * (homes[impl] > 1) for impl, env in set(kernels)}
    labels = pd.Series([names[kernel] for kernel in kernels], rows.index, dtype="string")
    if rows["run"].nunique() < 2:
        return labels
    runs = rows["run"].astype("string")
    repeats = runs.groupby([labels, rows["shape"]]).transform("nunique")
    is_single = repeats.groupby(labels).transform("max") <= 1
    return labels.where(is_single, labels + " (run " + runs + ")")
