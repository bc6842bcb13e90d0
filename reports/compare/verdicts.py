"""The verdict on one pair of cells."""

from dataclasses import dataclass
from enum import StrEnum

from narrowbench.reports.analysis import noise
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.sections import SETTING

# Kernel error repeats exactly, unless a kernel adds in a varying order.
_ERROR_GROWTH, _ERROR_FLOOR = 1.25, 1e-4
# How far past the threshold an interval may reach, and the cell still count as the same.
_SAME_MARGIN = 0.05
_IDENTITY = [*SETTING, "op_revision", "input_digest"]


class Verdict(StrEnum):
    """In the order in which they are shown."""

    BROKEN = "no longer ok"
    LESS_ACCURATE = "less accurate"
    SLOWER = "slower"
    NO_DATA = "not enough data"
    NOT_COMPARABLE = "not comparable"
    FASTER = "faster"
    FIXED = "now ok"
    SAME = "same"
    NEVER_OK = "ok on neither side"


@dataclass(frozen=True)
class Judged:
    old: Row
    new: Row
    verdict: Verdict
    reason: str | None = None
    ratio: float | None = None  # The new time over the old.
    interval: tuple[float, float] | None = None
    suspect: bool = False  # Not proven slower, though it was in every round.

    @property
    def shares_inputs(self) -> bool:
        return _both_ok(self.old, self.new) and not _differences(self.old, self.new, _IDENTITY[-2:])

    @property
    def lost_inputs(self) -> bool:
        """One revision of an operation must give the same bits everywhere."""
        differing = _differences(self.old, self.new, _IDENTITY[-2:])
        return _both_ok(self.old, self.new) and differing == ["input_digest"]


def judge_pairs(pairs: list[tuple[Row, Row]], threshold: float) -> list[Judged]:
    timed = {
        index: noise.ratio_of(new["round_times"], old["round_times"])
        for index, (old, new) in enumerate(pairs)
        if _both_ok(old, new) and not _differences(old, new, _IDENTITY)
    }
    ratios = dict(zip(timed, noise.pooled(list(timed.values())), strict=True))
    allowances = _allowances(ratios, 1 + threshold)
    cells = [
        _judge(old, new, ratios.get(index), allowances.get(index, 1), threshold)
        for index, (old, new) in enumerate(pairs)
    ]
    return sorted(cells, key=lambda cell: list(Verdict).index(cell.verdict))


def _allowances(ratios: dict[int, noise.Estimate], limit: float) -> dict[int, float]:
    """For how many tests each cell's interval must allow.

    That is all of them, unless several cells are past the limit in one direction. Those share the
    risk, as in Benjamini and Hochberg (1995), so unchanged code fails no more often.
    """
    tested = len(ratios)
    allowances: dict[int, float] = dict.fromkeys(ratios, tested)
    for sign in (1, -1):
        moved = {index: item for index, item in ratios.items() if item.value**sign > limit}
        chances = sorted(item.chance() for item in moved.values())
        risk = (1 - noise.CONFIDENCE) / max(1, tested)
        found = max((n for n, p in enumerate(chances, start=1) if p < n * risk), default=1)
        allowances |= dict.fromkeys(moved, tested / found)
    return allowances


def _both_ok(old: Row, new: Row) -> bool:
    return bool(old["status"] == new["status"] == "ok")


def _differences(old: Row, new: Row, fields: list[str]) -> list[str]:
    return [name for name in fields if old[name] != new[name]]


def _judge(
    old: Row, new: Row, ratio: noise.Estimate | None, tested: float, threshold: float
) -> Judged:
    if not _both_ok(old, new):
        return Judged(old, new, *_by_status(old, new))
    interval = ratio.interval(tested) if ratio else None
    figures = (ratio.value if ratio else None), interval
    differing = _differences(old, new, _IDENTITY)
    error, earlier = new["kernel_error"], old["kernel_error"]
    if "input_digest" not in differing and error > max(_ERROR_GROWTH * earlier, _ERROR_FLOOR):
        reason = f"kernel error rose from {earlier:.3g} to {error:.3g}"
        return Judged(old, new, Verdict.LESS_ACCURATE, reason, *figures)
    if ratio is None:
        return Judged(old, new, Verdict.NOT_COMPARABLE, f"they differ in {', '.join(differing)}")
    if interval is None:
        return Judged(
            old, new, Verdict.NO_DATA, "one round gives no interval; use --rounds 3", *figures
        )
    verdict = _by_time(ratio.value, *interval, 1 + threshold)
    if verdict is not Verdict.NO_DATA:
        return Judged(old, new, verdict, None, *figures)
    suspect = min(new["round_times"]) > max(old["round_times"]) * (1 + threshold)
    return Judged(old, new, verdict, "the rounds vary too much; add more", *figures, suspect)


def _by_status(old: Row, new: Row) -> tuple[Verdict, str]:
    if old["status"] != "ok":
        if new["status"] == "ok":
            return Verdict.FIXED, f"was {old['status']}"
        return Verdict.NEVER_OK, f"{new['status']}: {new['reason']}"
    # Another GPU model may lack a kernel.
    is_excused = new["status"] == "unsupported" and _differences(old, new, SETTING)
    verdict = Verdict.NOT_COMPARABLE if is_excused else Verdict.BROKEN
    return verdict, f"{new['status']}: {new['reason']}"


def _by_time(ratio: float, low: float, high: float, limit: float) -> Verdict:
    """A change must be real, and large enough. "Same" must rule out one that is far larger."""
    if low > 1 and ratio > limit:
        return Verdict.SLOWER
    if high < 1 and ratio < 1 / limit:
        return Verdict.FASTER
    is_close = max(ratio, 1 / ratio) <= limit and max(high, 1 / low) <= limit + _SAME_MARGIN
    return Verdict.SAME if is_close else Verdict.NO_DATA
