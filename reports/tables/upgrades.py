"""What an upgrade does: a verdict in words, and then each kernel that changed."""

import math
import textwrap
from collections import Counter, defaultdict

from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.compare.cautions import about_cards
from narrowbench.reports.compare.dispatch import DispatchChoice, is_default
from narrowbench.reports.compare.upgrades import HARMS, THRESHOLD, Effect, VersionStep, mean_ratio
from narrowbench.reports.compare.verdicts import Judged
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_QUIET = (Effect.SAME, Effect.UNJUDGED)
_TIMED = (Effect.SLOWER, Effect.SUSPECT, Effect.FASTER)
_LONGEST_REASON, _LONGEST_KERNEL, _MOST_SIZES = 160, 70, 6
METHOD = (
    "Cells are judged as by narrowbench compare: a change in time counts if it is over "
    f"{THRESHOLD:.0%} and beyond the noise between rounds. Times are geometric means of the new "
    "time against the old."
)
PLOT_CAPTION = (
    "Lower is faster. Each point is a geometric mean over the cases that the kernel ran in all its "
    f"versions. The band is {THRESHOLD:.0%} either way, and a gap is a version with no time."
)


def title(step: VersionStep) -> str:
    return " to ".join(step.names)


def verdict(step: VersionStep) -> str:
    """Say what an upgrade does, in sentences that stand alone, on a terminal too."""
    if not step.cells:
        return f"{title(step)}: no cell ran in both."
    counts = ", ".join(f"{len(cells)} {effect}" for effect, cells in step.cells.items())
    total = sum(map(len, step.cells.values()))
    sentences = [f"{title(step)}: {_headline(step)}.", f"Of {counted(total, 'cell')}, {counts}."]
    defaults = [cell for cells in step.cells.values() for cell in cells if is_default(cell.new)]
    if means := [
        f"{_change(ratio)} for {op}"
        for (_, op), cells in _by_kernel(defaults).items()
        if (ratio := mean_ratio(cells))
    ]:
        sentences.append(f"The time of the server's default: {', '.join(means)}.")
    if switched := sum(len(switch.cells) for switch in step.switches):
        sentences.append(f"Its kernel changed in {switched} of {counted(len(defaults), 'cell')}.")
    return " ".join(sentences)


def _headline(step: VersionStep) -> str:
    for effects, words in (
        ([Effect.WRONG], "wrong results from"),
        (HARMS, "worse for"),
        ([Effect.SUSPECT], "perhaps worse for"),
    ):
        cells = (cell for effect in effects for cell in step.cells.get(effect, []))
        if names := dict.fromkeys(cell.new["impl"] for cell in cells):
            return f"{words} {', '.join(names)}"
    unjudged = len(step.cells.get(Effect.UNJUDGED, []))
    if unjudged > sum(len(step.cells.get(effect, [])) for effect in (Effect.SAME, Effect.FASTER)):
        return "too little data to say"
    return "nothing that could be judged got worse" if unjudged else "nothing got worse"


def remarks(step: VersionStep) -> list[str]:
    """Say what limits the verdict."""
    found = []
    if step.libraries:
        moves = (
            f"{c.what.removeprefix('package ')} {c.old or 'absent'} to {c.new or 'absent'}"
            for c in step.libraries
        )
        found.append(f"Libraries: {', '.join(moves)}.")
    if step.withdrawn:
        found.append(f"Wrong before, and no longer supported: {', '.join(step.withdrawn)}.")
    if unjudged := step.cells.get(Effect.UNJUDGED):
        reason, _ = Counter(cell.reason for cell in unjudged).most_common(1)[0]
        count = counted(len(unjudged), "cell was", "cells were")
        found.append(f"{count} not judged. Most often, {reason}.")
    for name, rows in zip(step.names, (step.only_old, step.only_new), strict=True):
        if rows:
            ops = ", ".join(dict.fromkeys(row["op"] for row in rows))
            which = f"{counted(len(rows), 'cell')} of {ops}"
            found.append(f"Planned only for {name}, and not compared: {which}.")
    cells = [cell for own in step.cells.values() for cell in own]
    return [*found, *about_cards(cells, THRESHOLD), *step.cautions]


def changes(step: VersionStep) -> Table:
    totals = Counter(_kernel(cell) for cells in step.cells.values() for cell in cells)
    rows = [
        [
            effect,
            *kernel,
            f"{len(cells)} of {totals[kernel]}",
            _change(mean_ratio(cells)),
            _example(effect, cells),
        ]
        for effect, own in step.cells.items()
        if effect not in _QUIET
        for kernel, cells in sorted(_by_kernel(own).items(), key=lambda item: _weight(item[1]))
    ]
    headers = ["Change", "Implementation", "Operation", "Cells", "Time", "Where"]
    return Table(f"What changed, {title(step)}", headers, rows, [3, 4], METHOD)


def default_kernels(step: VersionStep) -> Table:
    rows = [
        [
            switch.cells[0].new["op"],
            _cases([cell.new for cell in switch.cells]),
            _choice(switch.old),
            _choice(switch.new),
            _change(mean_ratio(switch.cells)),
        ]
        for switch in step.switches
    ]
    caption = (
        "The backend that the server chose, and the kernels in the GPU's trace, where they differ. "
        "A new name may be the same code, and a new tile size does not count."
    )
    headers = ["Operation", "Cases", "Was", "Now", "Time"]
    return Table(f"The default kernel, {title(step)}", headers, rows, [4], caption)


def _kernel(cell: Judged) -> tuple[str, str]:
    return cell.new["impl"], cell.new["op"]


def _by_kernel(cells: list[Judged]) -> dict[tuple[str, str], list[Judged]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[_kernel(cell)].append(cell)
    return groups


def _weight(cells: list[Judged]) -> tuple[bool, float]:
    """Give a sort key: first the default, which most people run, and then the largest change."""
    return not is_default(cells[0].new), -abs(math.log(mean_ratio(cells) or 1))


def _change(ratio: float | None) -> str:
    return figures.ABSENT if ratio is None else f"{ratio - 1:+.1%}"


def _example(effect: Effect, cells: list[Judged]) -> str:
    if effect in _TIMED:
        most = max(cells, key=lambda cell: abs(math.log(cell.ratio or 1)))
        times = " to ".join(figures.figure(row["time_us"]) for row in (most.old, most.new))
        return f"{'most ' * (len(cells) > 1)}at {most.new['case']}: {times} µs"
    first = cells[0]
    if effect in (Effect.NEW, Effect.FIXED):
        reason = f"was {first.old['status']}: {first.old['reason']}"
    else:
        reason = first.new["reason"] or first.reason or ""
    return f"at {first.new['case']}: {textwrap.shorten(reason, _LONGEST_REASON)}"


def _cases(rows: list[Row]) -> str:
    """Name the one case, or count the cases and give their sizes along the first axis.

    Servers choose mostly by the number of tokens, which is the first axis.
    """
    if len(rows) == 1:
        return str(rows[0]["case"])
    axis = describe(rows[0]["op"]).axes[0]
    sizes = sorted({row["sizes"][axis] for row in rows})
    listed = ", ".join(map(str, sizes))
    span = listed if len(sizes) <= _MOST_SIZES else f"{sizes[0]} to {sizes[-1]}"
    return f"{len(rows)}, with {axis.upper()} = {span}"


def _choice(choice: DispatchChoice) -> str:
    names = (n if len(n) <= _LONGEST_KERNEL else f"{n[:_LONGEST_KERNEL]}…" for n in choice.kernels)
    return ": ".join(filter(None, [choice.backend, ", ".join(names)])) or figures.ABSENT
