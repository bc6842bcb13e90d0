"""One implementation across library versions, and across GPU models."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pandas as pd

from narrowbench.reports.analysis.collate import Row, records
from narrowbench.reports.analysis.sections import SETTING, Section, geometric_mean
from narrowbench.reports.analysis.versions import version_key

_CASE = ["case", "op_revision", "input_digest"]


@dataclass(frozen=True)
class Upgrade:
    impl: str
    old: str
    new: str
    speedups: "pd.Series[float]"  # By line, for those that both versions ran.


@dataclass(frozen=True)
class OnGpu:
    """One implementation's figures on one GPU model, as geometric means."""

    time_us: float
    speedup: float  # Over the first GPU that ran it.
    of_roofline: float | None


@dataclass(frozen=True)
class AcrossGpus:
    first: Row  # For the operation, the implementation, the environment and the method.
    cases: int
    by_gpu: dict[str, OnGpu]


def upgrades(section: Section) -> Iterator[Upgrade]:
    columns = section.cells[["impl", "vendor", "env", "column"]].drop_duplicates()
    pins: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for impl, vendor, env, column in columns.itertuples(index=False):
        if column in section.contenders:
            pins[impl, vendor][env] = column  # The latest run's.
    for (impl, vendor), by_env in pins.items():
        for old, new in itertools.pairwise(sorted(by_env, key=partial(version_key, vendor=vendor))):
            speedups = (section.times[by_env[old]] / section.times[by_env[new]]).dropna()
            if len(speedups):
                yield Upgrade(impl, old, new, speedups)


def across_gpus(timed: pd.DataFrame) -> Iterator[AcrossGpus]:
    """Compare each implementation across GPU models.

    The means are over the cases that ran on each GPU with the same inputs, in its latest run.
    """
    models = list(timed["gpu"].unique())
    for _, group in timed.groupby(["op", "variant", "impl", "env", *SETTING[1:]], sort=False):
        # The frame is in the order of the runs.
        latest = group.drop_duplicates(["gpu", *_CASE], keep="last")
        times, fractions = (
            latest.pivot(index=_CASE, columns="gpu", values=value)
            for value in ("time_us", "of_roofline")
        )
        shared, ran = times.dropna().index, [model for model in models if model in times]
        if len(ran) < 2 or shared.empty:
            continue
        times, fractions = times.loc[shared], fractions.loc[shared]
        by_gpu = {
            model: OnGpu(
                geometric_mean(times[model]),
                geometric_mean(times[ran[0]] / times[model]),
                geometric_mean(fractions[model]) if fractions[model].notna().all() else None,
            )
            for model in ran
        }
        yield AcrossGpus(records(group[:1])[0], len(shared), by_gpu)
