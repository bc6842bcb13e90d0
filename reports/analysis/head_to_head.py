"""Set chosen kernels against the best right rival on each of their cases."""

import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import Row, as_ranked, records
from narrowbench.reports.analysis.comparison_rules import Outcome, between, competes
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.results.subset import is_named, require_named

_case = operator.itemgetter(*SETTING, "suite", "op", "case")
_inputs = operator.itemgetter("input_digest", "op_revision")
_kernel = operator.itemgetter("impl", "env", "suite", "op", "run")


@dataclass(frozen=True)
class HeadToHead:
    """One kernel on one case."""

    own: Row
    rivals: list[Row]  # Those that were right on the same inputs, fastest first.
    is_apart: bool  # Whether the best ran in another run, or on another card.
    has_other_inputs: bool  # Whether a right rival was left out for its inputs.

    @property
    def speedup(self) -> float | None:
        is_timed = self.own["status"] == "ok" and self.rivals
        return self.rivals[0]["time_us"] / self.own["time_us"] if is_timed else None

    @property
    def outcome(self) -> Outcome:
        """Judge it against its best rival. Both must have a time."""
        times = self.own["round_times"], self.rivals[0]["round_times"]
        return between(*times, is_apart=self.is_apart)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Give the speedup's interval, if both kernels ran in one run and on one card.

        Rounds say nothing of the noise between runs or cards.
        """
        if self.speedup is None or self.is_apart:
            return None
        sides = self.rivals[0]["round_times"], self.own["round_times"]
        return noise.ratio_of(*sides).interval() if min(map(len, sides)) > 1 else None


def head_to_heads(report: Report, globs: list[str]) -> list[list[HeadToHead]]:
    """Set the named kernels against their rivals, in a list for each kernel and operation.

    Runs stay apart, as the code may differ.
    """
    results = report.results
    contenders = [row for row in results.measurements if row.role == "contender"]
    named = require_named(globs, contenders)
    require_named(report.baselines, contenders, "--baseline")
    rows = records(as_ranked(report.frame[report.frame["role"] == "contender"]))
    fields: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        if (row["impl"], row["env"]) not in named and _competes(row, report.baselines):
            fields[_case(row)].append(row)
    found = defaultdict(list)
    for row in (row for row in rows if (row["impl"], row["env"]) in named):
        field = [] if row["status"] == "unsupported" else fields[_case(row)]
        right = [rival for rival in _nearest(field, row) if rival["status"] == "ok"]
        # A row that never got its inputs has no time, so any rival may stand beside it.
        rivals = [x for x in right if _inputs(x) == _inputs(row) or not row["input_digest"]]
        rivals.sort(key=operator.itemgetter("time_us"))
        is_apart = any(
            best["run"] != row["run"] or len(best["cards"] | row["cards"]) > 1
            for best in rivals[:1]
        )
        found[_kernel(row)].append(HeadToHead(row, rivals, is_apart, len(rivals) < len(right)))
    return list(found.values())


def _competes(row: Row, baselines: list[str]) -> bool:
    """Say whether a kernel is a rival. A user may name any as the baseline."""
    if baselines:
        return is_named(baselines, row["impl"], row["env"])
    return competes(row["impl"])


def _nearest(field: list[Row], own: Row) -> list[Row]:
    """Pick each rival's row from the same run, or else from its latest, and never its luckiest."""
    in_order = sorted(field, key=lambda row: row["run"] == own["run"])
    return list({(row["impl"], row["env"]): row for row in in_order}.values())
