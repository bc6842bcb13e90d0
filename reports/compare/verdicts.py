"""The verdict on one pair of cells."""

import operator
from enum import StrEnum
from typing import NamedTuple

from narrowbench.harness.records.results import FAILURES
from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.comparison_rules import TIE_REACH, Outcome, outcome
from narrowbench.reports.analysis.sections import SETTING
from narrowbench.reports.compare.sides import is_contender, is_unreached

# How much slower, on top of the threshold, a cell may be when the two sides ran on different cards
# of one model. It must cover the largest difference that unchanged code shows between two cards,
# and leave a slowdown of 10% outside. `python -m benchmarks.cards` measures both.
CARD_ALLOWANCE = 0.035
# The shortest kernels differ by up to three steps of the GPU's timestamps, which is a larger share.
CARD_ALLOWANCE_US = 0.1
# Kernel error repeats exactly, unless a kernel adds in a varying order.
_ERROR_GROWTH, _ERROR_FLOOR = 1.25, 1e-4
# No noise between processes makes one round this many times as long as all of the other side's.
WILD_ROUND = 1.5
_IDENTITY = [*SETTING, "op_revision", "input_digest"]
_identity = operator.itemgetter(*_IDENTITY)


class Verdict(StrEnum):
    """The verdicts on a pair of cells, in the order in which they are shown."""

    BROKEN = "no longer ok"
    NOW_FAILS = "now fails"
    LESS_ACCURATE = "less accurate"
    SLOWER = "slower"
    NO_DATA = "not enough data"
    NOT_MEASURED = "not measured"
    NOT_COMPARABLE = "not comparable"
    FASTER = "faster"
    FIXED = "now ok"
    MEASURED_ONCE = "measured once"
    SAME = "same"
    NEVER_OK = "ok on neither side"


WORSE = (Verdict.BROKEN, Verdict.NOW_FAILS, Verdict.LESS_ACCURATE, Verdict.SLOWER)
_BY_OUTCOME = {
    Outcome.FASTER: Verdict.FASTER,
    Outcome.SLOWER: Verdict.SLOWER,
    Outcome.TIED: Verdict.SAME,
    Outcome.INCONCLUSIVE: Verdict.NO_DATA,
}


class Judged(NamedTuple):
    old: Row  # All None, for a cell that only the new side has.
    new: Row
    verdict: Verdict
    reason: str | None = None
    ratio: float | None = None  # The new time over the old.
    interval: tuple[float, float] | None = None
    suspect: bool = False  # Not proven slower, but too much points that way to let it pass.

    @property
    def gates(self) -> bool:
        """Tell whether this cell can fail the comparison.

        A yardstick is no part of what is being judged, so it only warns.
        """
        return is_contender(self.new)

    @property
    def changed_card(self) -> bool:
        return _changed_card(self.old, self.new)

    @property
    def shares_inputs(self) -> bool:
        return _both_ok(self.old, self.new) and not _differences(self.old, self.new, _IDENTITY[-2:])

    @property
    def lost_inputs(self) -> bool:
        """Tell whether the inputs differ, although the operation's revision is the same.

        One revision of an operation must give the same bits everywhere.
        """
        differing = _differences(self.old, self.new, _IDENTITY[-2:])
        return _both_ok(self.old, self.new) and differing == ["input_digest"]


def judge_pairs(
    pairs: list[tuple[Row, Row]], threshold: float, card_allowance: float = CARD_ALLOWANCE
) -> list[Judged]:
    """Judge each pair: the contenders in order, and then the yardsticks.

    Yardsticks have no say in a contender's interval.
    """
    cells = _judge_together([p for p in pairs if is_contender(p[1])], threshold, card_allowance)
    if len(cells) < len(pairs):
        cells += [c for c in _judge_together(pairs, threshold, card_allowance) if not c.gates]
    return cells


def judge_newcomers(rows: list[Row]) -> list[Judged]:
    """Fail the cells that only the new side has, if they are wrong.

    A wrong result needs no baseline.
    """
    return [
        Judged(dict.fromkeys(row), row, Verdict.NOW_FAILS, f"wrong: {row['reason']} (not in OLD)")
        for row in rows
        if row["status"] == "wrong" and not row["caveats"]
    ]


def worst_first(cells: list[Judged]) -> list[Judged]:
    places = {verdict: place for place, verdict in enumerate(Verdict)}
    return sorted(
        cells, key=lambda c: (not c.gates, places[c.verdict], not c.suspect, -(c.ratio or 0))
    )


def limit_across_cards(threshold: float, card_allowance: float = CARD_ALLOWANCE) -> float:
    """Give the largest ratio that is no change, between two cards."""
    return (1 + threshold) * (1 + card_allowance)


def _judge_together(
    pairs: list[tuple[Row, Row]], threshold: float, card_allowance: float
) -> list[Judged]:
    timed = {
        index: noise.ratio_of(new["round_times"], old["round_times"])
        for index, (old, new) in enumerate(pairs)
        if _both_ok(old, new) and _identity(old) == _identity(new)
    }
    ratios = dict(zip(timed, noise.pooled(list(timed.values())), strict=True))
    # A card shifts each cell by its own amount, which no number of rounds averages out. Taking
    # out the shift that the cells share would hide a slowdown that they share.
    limits = [_limit(old, new, threshold, card_allowance) for old, new in pairs]
    allowances = _allowances(ratios, limits)
    return [
        _judge(old, new, ratios.get(index), allowances.get(index, 1), limits[index])
        for index, (old, new) in enumerate(pairs)
    ]


def _limit(old: Row, new: Row, threshold: float, card_allowance: float) -> float:
    if not (card_allowance and _changed_card(old, new) and _both_ok(old, new)):
        return 1 + threshold
    shortest_us: float = min(old["time_us"], new["time_us"])
    return max(limit_across_cards(threshold, card_allowance), 1 + CARD_ALLOWANCE_US / shortest_us)


def _allowances(ratios: dict[int, noise.Estimate], limits: list[float]) -> dict[int, float]:
    """Give the number of tests that each cell's interval must allow for.

    That is all of them, unless several cells are past the limit in one direction. Those share the
    risk, as in Benjamini and Hochberg (1995), so unchanged code fails no more often.
    """
    tested = len(ratios)
    allowances: dict[int, float] = dict.fromkeys(ratios, tested)
    for sign in (1, -1):
        moved = {index: item for index, item in ratios.items() if item.value**sign > limits[index]}
        chances = sorted(item.chance() for item in moved.values())
        risk = (1 - noise.CONFIDENCE) / max(1, tested)
        found = max((n for n, p in enumerate(chances, start=1) if p < n * risk), default=1)
        allowances |= dict.fromkeys(moved, tested / found)
    return allowances


def _both_ok(old: Row, new: Row) -> bool:
    return bool(old["status"] == new["status"] == "ok")


def _changed_card(old: Row, new: Row) -> bool:
    """Tell whether two rows ran on different cards of one model.

    Results that name no card get no allowance.
    """
    is_known = old["cards"] and new["cards"]
    return bool(is_known and old["cards"] != new["cards"] and old["gpu"] == new["gpu"])


def _differences(old: Row, new: Row, fields: list[str]) -> list[str]:
    return [name for name in fields if old[name] != new[name]]


def _judge(old: Row, new: Row, ratio: noise.Estimate | None, tested: float, limit: float) -> Judged:
    if not _both_ok(old, new):
        return Judged(old, new, *_by_status(old, new))
    interval = ratio.interval(tested) if ratio else None
    figures = (ratio.value if ratio else None), interval
    # Only cells that differ in nothing have a ratio.
    differing = [] if ratio else _differences(old, new, _IDENTITY)
    error, earlier = new["kernel_error"], old["kernel_error"]
    # A server's rows have no error.
    has_errors = None not in (error, earlier) and "input_digest" not in differing
    if has_errors and error > max(_ERROR_GROWTH * earlier, _ERROR_FLOOR):
        reason = f"kernel error rose from {earlier:.3g} to {error:.3g}"
        return Judged(old, new, Verdict.LESS_ACCURATE, reason, *figures)
    if ratio is None:
        return Judged(old, new, Verdict.NOT_COMPARABLE, f"they differ in {', '.join(differing)}")
    if interval is None:
        verdict, reason = Verdict.NO_DATA, "one round gives no interval; use --rounds 3"
    else:
        verdict, reason = (
            _BY_OUTCOME[outcome(ratio.value, interval, limit - 1)],
            "the rounds vary too much; make a new run with more --rounds",
        )
    if verdict is not Verdict.NO_DATA:
        return Judged(old, new, verdict, None, *figures)
    if sign := _sign_of_slowing(old["round_times"], new["round_times"], ratio.value, limit):
        return Judged(old, new, verdict, f"{sign}, but {reason}", *figures, suspect=True)
    return Judged(old, new, verdict, reason, *figures)


def _sign_of_slowing(
    old: noise.Rounds, new: noise.Rounds, ratio: float, limit: float
) -> str | None:
    """Name any sign in the rounds that the new side is slower.

    Slow rounds widen their own interval, and must not hide in it.
    """
    if min(new) > max(old) * limit:
        return "slower in every round"
    if ratio > limit + TIE_REACH:
        return "far slower at the median"
    if max(new) > max(old) * limit * WILD_ROUND:
        return f"one round took {max(new) / max(old):.1f} times OLD's slowest"
    return None


def _by_status(old: Row, new: Row) -> tuple[Verdict, str]:
    was, now = "not measured" if is_unreached(old) else old["status"], new["status"]
    if now == "wrong" and was != "wrong" and new["caveats"]:
        return Verdict.NOT_COMPARABLE, "NEW is from before caveats, when a known limit got no time"
    if now == "wrong" and was not in ("ok", "wrong"):
        return Verdict.NOW_FAILS, f"wrong: {new['reason']} (was {was})"
    if is_unreached(old) or is_unreached(new):
        return Verdict.NOT_MEASURED, f"{'NEW' if is_unreached(new) else 'OLD'} stopped before it"
    if was == "unsupported" and now in FAILURES:
        return Verdict.NOW_FAILS, f"{now}: {new['reason']} (was {was})"
    if was != "ok":
        if now == "ok":
            return Verdict.FIXED, f"was {was}"
        return Verdict.NEVER_OK, f"{now}: {new['reason']}"
    # Another GPU model may lack a kernel.
    is_excused = new["status"] == "unsupported" and _differences(old, new, SETTING)
    verdict = Verdict.NOT_COMPARABLE if is_excused else Verdict.BROKEN
    return verdict, f"{new['status']}: {new['reason']}"
