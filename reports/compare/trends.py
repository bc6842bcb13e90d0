"""Each kernel's time across the versions of its vendor."""

from collections import defaultdict
from dataclasses import dataclass

from narrowbench.harness.records.results import FAILURES
from narrowbench.reports.analysis.collate import records
from narrowbench.reports.analysis.sections import geometric_mean
from narrowbench.reports.compare.sides import is_contender, is_unreached
from narrowbench.reports.compare.upgrades import History


@dataclass(frozen=True)
class Trend:
    op: str
    impl: str
    # By the version's place: the time over that in the first version that ran it.
    ratios: dict[int, float]
    failing: set[int]  # The places where some case was wrong or failed.


def trends(history: History) -> list[Trend]:
    """Give each kernel's time in each version, relative to its first.

    Every point of a kernel is over the same cases, or a lost case would look like a change.
    """
    times: dict[tuple[str, str], dict[int, dict[tuple[str, ...], float]]] = defaultdict(dict)
    failing = defaultdict(set)
    for place, side in enumerate(history.sides):
        for row in filter(is_contender, records(side.rows)):
            kernel = row["op"], row["impl"]
            if row["status"] == "ok":
                case = row["suite"], row["case"], row["op_revision"], row["input_digest"]
                times[kernel].setdefault(place, {})[case] = row["time_us"]
            elif row["status"] in FAILURES and not is_unreached(row):
                failing[kernel].add(place)
    found = []
    for kernel, versions in times.items():
        first = next(iter(versions.values()))
        if shared := [case for case in first if all(case in own for own in versions.values())]:
            ratios = {
                place: geometric_mean([own[case] / first[case] for case in shared])
                for place, own in versions.items()
            }
            found.append(Trend(*kernel, ratios, failing[kernel]))
    return found
