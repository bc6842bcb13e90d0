"""What each step from one version of a vendor to the next does, within one run."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from narrowbench.harness.records.results import PlannedEnvironment, Run
from narrowbench.reports.analysis.collate import Row, as_ranked
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING, geometric_mean
from narrowbench.reports.analysis.versions import version_key
from narrowbench.reports.compare.changes import ProvenanceChange, ceiling_moves, provenance_changes
from narrowbench.reports.compare.dispatch import Switch, switches
from narrowbench.reports.compare.sides import Side, is_contender, pair_cells
from narrowbench.reports.compare.verdicts import Judged, Verdict, judge_newcomers, judge_pairs

THRESHOLD = 0.03  # As for `compare`.
# All that is read of a step's cells. Each further column is copied for every one of them.
_READ = [*SETTING, "suite", "op", "case", "sizes", "env", "impl", "role", "status", "reason"]
_READ += ["op_revision", "input_digest", "cards", "time_us", "round_times", "kernel_error"]
_READ += ["cause", "caveats"]


class Effect(StrEnum):
    """What an upgrade does to a cell, in the order in which they are shown."""

    WRONG = "now wrong"
    FAILS = "now failing"
    LESS_ACCURATE = "less accurate"
    GONE = "no longer supported"
    SLOWER = "slower"
    SUSPECT = "perhaps slower"
    FASTER = "faster"
    FIXED = "fixed"
    NEW = "newly supported"
    SAME = "the same"
    UNJUDGED = "not judged"


HARMS = (Effect.WRONG, Effect.FAILS, Effect.LESS_ACCURATE, Effect.GONE, Effect.SLOWER)
_BY_VERDICT = {
    Verdict.LESS_ACCURATE: Effect.LESS_ACCURATE,
    Verdict.SLOWER: Effect.SLOWER,
    Verdict.FASTER: Effect.FASTER,
    Verdict.SAME: Effect.SAME,
}


@dataclass(frozen=True)
class VersionStep:
    old: Side
    new: Side
    cells: dict[Effect, list[Judged]]  # Of the contenders. Those that never ran are left out.
    switches: list[Switch]
    libraries: list[ProvenanceChange]
    only_old: list[Row]  # Planned for one version alone.
    only_new: list[Row]
    cautions: list[str]
    withdrawn: list[str]  # Implementations that were wrong, and are now unsupported.

    @property
    def names(self) -> tuple[str, str]:
        return self.old.envs[0].name, self.new.envs[0].name


@dataclass(frozen=True)
class History:
    """One vendor's versions in one run, oldest first. They shared a GPU and a method."""

    run: Run
    vendor: str
    sides: list[Side]
    steps: list[VersionStep]


def histories(report: Report) -> Iterator[History]:
    for run in report.results.runs.values():
        by_vendor: dict[str, list[PlannedEnvironment]] = defaultdict(list)
        for env in run.environments:
            by_vendor[env.vendor].append(env)
        for vendor, envs in by_vendor.items():
            if len(envs) > 1:
                envs.sort(key=lambda env: version_key(env.name, env.vendor))
                sides = _sides(report, run, envs)
                steps = list(itertools.starmap(_step, itertools.pairwise(sides)))
                yield History(run, vendor, sides, steps)


def mean_ratio(cells: list[Judged]) -> float | None:
    """Give the geometric mean of the new time over the old."""
    ratios = [cell.ratio for cell in cells if cell.ratio]
    return geometric_mean(ratios) if ratios else None


def _sides(report: Report, run: Run, envs: list[PlannedEnvironment]) -> list[Side]:
    """Make a side for each of these environments, from this run alone.

    A report may hold other runs of these environments, on other cards.
    """
    names = {env.name for env in envs}
    own = [row for row in report.results.measurements if row.env in names and row.run == run.run]
    results = replace(
        report.results,
        runs={run.run: run},
        processes=[item for item in report.results.processes if item.run == run.run],
        measurements=own,
    )
    frame = as_ranked(report.frame)
    in_run = frame["run"] == run.run
    return [
        Side(
            results,
            run,
            [e],
            frame.loc[in_run & (frame["env"] == e.name), _READ],
            names_its_env=True,
        )
        for e in envs
    ]


def _step(old: Side, new: Side) -> VersionStep:
    pairing = pair_cells(old, new)
    pairs = [pair for pair in pairing.pairs if is_contender(pair[1])]
    judged = judge_pairs(pairs, THRESHOLD) + judge_newcomers(pairing.only_new)
    by_effect = defaultdict(list)
    for cell in judged:
        by_effect[_of(cell)].append(cell)
    cells = {effect: by_effect[effect] for effect in Effect if effect in by_effect}
    statuses = ((c.old["status"], c.new["status"], c.new["impl"]) for c in by_effect[None])
    withdrawn = (impl for was, now, impl in statuses if (was, now) == ("wrong", "unsupported"))
    shown = {f"package {name}" for side in (old, new) for name in side.envs[0].libraries}
    return VersionStep(
        old,
        new,
        cells,
        switches(judged, old.results),
        [change for change in provenance_changes(old, new) if change.what in shown],
        pairing.only_old,
        pairing.only_new,
        ceiling_moves(old, new, THRESHOLD),
        [*dict.fromkeys(withdrawn)],
    )


def _of(cell: Judged) -> Effect | None:
    if cell.verdict in (Verdict.BROKEN, Verdict.NOW_FAILS):
        return {"wrong": Effect.WRONG, "unsupported": Effect.GONE}.get(
            cell.new["status"], Effect.FAILS
        )
    if cell.verdict is Verdict.FIXED:
        return Effect.NEW if cell.old["status"] == "unsupported" else Effect.FIXED
    if cell.verdict is Verdict.NEVER_OK:
        return None
    return Effect.SUSPECT if cell.suspect else _BY_VERDICT.get(cell.verdict, Effect.UNJUDGED)
