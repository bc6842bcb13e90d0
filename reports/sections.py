"""Group rows that may be compared: the same GPU model, method, operation and inputs."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from reports import noise

SETTING = ["gpu", "timer", "cache", "power"]
_WORK = ["suite", "op", "variant"]


@dataclass(frozen=True)
class Section:
    """A grid with a line for each shape and a column for each implementation."""

    title: str
    setting: str
    cells: pd.DataFrame  # Collated rows, with their "line" and "column".
    contenders: list[str]
    yardsticks: list[str]  # Other work, which is shown but not ranked.

    @property
    def columns(self) -> list[str]:
        return self.contenders + self.yardsticks

    @cached_property
    def lines(self) -> list[str]:
        return list(self.cells["line"].unique())

    @cached_property
    def times(self) -> pd.DataFrame:
        return self.grid("time_us")

    @property
    def has_split_shapes(self) -> bool:
        return len(self.lines) > self.cells["shape"].nunique()

    def grid(self, value: str) -> pd.DataFrame:
        # Unlike pivot_table, pivot raises on a duplicate instead of averaging it.
        grid = self.cells.pivot(index="line", columns="column", values=value)
        return grid.reindex(index=self.lines, columns=self.columns)

    @cached_property
    def rankings(self) -> "dict[Hashable, pd.Series[float]]":
        """For each line, the times of the contenders that were right, fastest first."""
        lines = self.times[self.contenders].iterrows()
        return {line: times.dropna().sort_values(kind="stable") for line, times in lines}

    @cached_property
    def leaders(self) -> dict[Hashable, list[str]]:
        """For each line, the fastest contender and those that it does not lead beyond the noise."""
        rounds = self.grid("round_times").to_dict("index")
        return {
            line: [
                name
                for place, name in enumerate(ranking.index)
                if not place or noise.is_tie(rounds[line][ranking.index[0]], rounds[line][name])
            ]
            for line, ranking in self.rankings.items()
        }

    def speedup(self, column: str, baseline: str) -> tuple[float, int]:
        """The geometric mean over the lines that both ran, and the number of those lines."""
        ratios = (self.times[baseline] / self.times[column]).dropna()
        return geometric_mean(ratios), len(ratios)


def geometric_mean(values: "pd.Series[float]") -> float:
    return float(np.exp(np.log(values).mean())) if len(values) else float("nan")


def split_sections(frame: pd.DataFrame) -> list[Section]:
    sections = []
    for _, rows in frame[frame["role"] != "ceiling"].groupby([*SETTING, "suite"], sort=False):
        yardsticks = rows[rows["role"] == "yardstick"]
        used = pd.Series(False, index=yardsticks.index)
        rivals = rows[rows["role"] == "contender"]
        for (suite, op, _), contenders in rivals.groupby(_WORK, sort=False):
            fits = _fitting(yardsticks, contenders)
            # A suite's other operations have their own tables, and also stand beside its main one.
            others = rivals[(rivals["op"] != op) & (op == suite)]
            beside = [others[_fitting(others, contenders)], yardsticks[fits]]
            sections.append(_section(contenders, pd.concat(beside)))
            used |= fits
        # With nothing to stand beside, a yardstick is shown as the operation that it is.
        for _, alone in yardsticks[~used].groupby(_WORK, sort=False):
            sections.append(_section(alone, alone[:0]))
    return sections


def _fitting(yardsticks: pd.DataFrame, contenders: pd.DataFrame) -> "pd.Series[bool]":
    fields = set(contenders["variant"].iloc[0].split())
    agrees = yardsticks["variant"].map(lambda variant: set(variant.split()) <= fields)
    return agrees.astype(bool) & yardsticks["shape"].isin(contenders["shape"])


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
    """A shape whose rows saw different inputs gets a line for each set of inputs."""
    inputs = rows["input_digest"].astype("string") + " r" + rows["op_revision"].astype("string")
    by_shape = inputs.groupby(rows["shape"])
    # A row that never got its inputs has no time either, so any line will do for it.
    inputs = inputs.fillna(by_shape.transform("first"))
    shapes = rows["shape"].astype("string")
    return shapes.where(by_shape.transform("nunique") <= 1, shapes + " (inputs " + inputs + ")")


def _column_labels(rows: pd.DataFrame) -> "pd.Series[str]":
    """Name the environment and the run only where the implementation alone is ambiguous."""
    impls, envs, runs = (rows[name].astype("string") for name in ("impl", "env", "run"))
    labels = impls.where(envs.groupby(impls).transform("nunique") <= 1, impls + "@" + envs)
    repeats = runs.groupby([labels, rows["shape"]]).transform("nunique")
    is_single = repeats.groupby(labels).transform("max") <= 1
    return labels.where(is_single, labels + " (run " + runs + ")")
