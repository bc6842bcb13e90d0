"""What each plot of a section shows. This needs no matplotlib, so it can tell what to leave out."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from narrowbench.harness.records.cases import shape_text
from narrowbench.reports.analysis.baselines import choose_baselines
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.comparison_rules import OWN
from narrowbench.reports.analysis.findings import Line, Place, yardstick_of
from narrowbench.reports.analysis.sections import Section, geometric_mean
from narrowbench.reports.compare.dispatch import is_default
from narrowbench.reports.plots.styles import YARDSTICK, Style, style_of

_MOST_CURVES = 8


@dataclass(frozen=True)
class Curve:
    name: str
    style: Style
    is_choice: bool
    is_repeat: bool  # Another version of a kernel that is drawn already.
    values: dict[Place, list[float]]  # One for each shape.


@dataclass(frozen=True)
class Curves:
    curves: list[Curve]
    places: list[Place]
    axis: str
    quantity: str
    is_ratio: bool  # Otherwise it is a fraction.
    left_out: int

    @property
    def points(self) -> int:
        return sum(len(curve.values) for curve in self.curves)


@dataclass(frozen=True)
class Winner:
    name: str
    impl: str
    lead: float | None  # Over the runner-up.
    is_tied: bool
    loses_to: str | None  # The yardstick's name, if that is faster still.


def winner_map(section: Section) -> dict[str, dict[Place, Winner]]:
    """Give each shape's fastest choice, by the rest of the shape and then by the first size."""
    found: dict[str, dict[Place, Winner]] = defaultdict(dict)
    for label, (first, *tied) in section.leaders.items():
        line = section.latest[label]
        row, rivals = line[first], [name for name in section.choices if name in line]
        lead = min(
            (line[n]["time_us"] / row["time_us"] for n in rivals if n != first), default=None
        )
        scale = line.get(yardstick_of(section) or "")
        loses = section.yardstick if scale and scale["time_us"] < row["time_us"] else None
        winner = Winner(first, row["impl"], lead, bool(tied), loses.name if loses else None)
        size, rest = _split(row)
        found[rest][size] = winner
    return dict(found)


def _split(row: Row) -> tuple[Place, str]:
    (_, size), *rest = row["sizes"].items() or [("", "")]
    # A line's label may go on to name a mode, a tensor or its inputs.
    more = row["line"].removeprefix(shape_text(row["sizes"]))
    return size, " ".join(f"{axis.upper()}={value}" for axis, value in rest) + more


def default_of(section: Section, requested: list[str]) -> str | None:
    """Give the requested baseline, or else a server's own choice, or else the usual one."""
    timed = {name: row for line in section.latest.values() for name, row in line.items()}
    if asked := [
        name for name in choose_baselines(section, requested) * bool(requested) if name in timed
    ]:
        return asked[0]
    own = [name for name in section.choices if name in timed]
    usual = [name for name in choose_baselines(section, []) if name in own]
    return next(iter([name for name in own if is_default(timed[name])] + usual + own), None)


def speeds(section: Section, default: str) -> Curves:
    def speed(line: Line, name: str) -> float | None:
        return line[default]["time_us"] / line[name]["time_us"] if default in line else None

    first = [default, *filter(None, [yardstick_of(section)])]
    return _curves(section, speed, first, f"Speed against {default}", is_ratio=True)


def rooflines(section: Section) -> Curves:
    def fraction(line: Line, name: str) -> float | None:
        return line[name]["of_roofline"] or None

    return _curves(section, fraction, [], "Fraction of the roofline", is_ratio=False)


def _curves(
    section: Section,
    value_of: Callable[[Line, str], float | None],
    first: list[str],
    quantity: str,
    *,
    is_ratio: bool,
) -> Curves:
    """Give a curve of `value_of` for each kernel.

    An emulation is left out, since it would flatten the rest.
    """
    ours = [name for name in section.contenders if section.impls[name].startswith(OWN)]
    lines = [line for line in section.latest.values() if line]
    rows = [next(iter(line.values())) for line in lines]
    sizes = [_split(row)[0] for row in rows]
    # With one size, or with several kinds of work, there is no curve to follow.
    is_by_line = len(set(sizes)) < 2 or len({row["mode"] for row in rows}) > 1
    places = [row["line"] for row in rows] if is_by_line else sizes
    values: dict[str, dict[Place, list[float]]] = {}
    for name in dict.fromkeys([*first, *section.choices, *ours]):
        for place, line in zip(places, lines, strict=True):
            if name in line and (value := value_of(line, name)):
                values.setdefault(name, {}).setdefault(place, []).append(value)

    def rank(name: str) -> tuple[bool, float]:
        return name not in first, -max(map(geometric_mean, values[name].values()))

    # A second version of a kernel is the first to go.
    seen, repeats = Counter[str](), {}
    for name in sorted(values, key=rank):
        repeats[name] = seen[section.impls[name]] > 0
        seen[section.impls[name]] += 1
    kept = sorted(repeats, key=repeats.__getitem__)[:_MOST_CURVES]
    curves = [_curve(section, name, values[name], is_repeat=repeats[name]) for name in kept]
    axis = section.operation.axes[0].upper()
    return Curves(
        curves, list(dict.fromkeys(places)), axis, quantity, is_ratio, len(values) - len(kept)
    )


def _curve(
    section: Section, name: str, values: dict[Place, list[float]], *, is_repeat: bool
) -> Curve:
    impl = section.impls[name]
    if section.yardstick and name == section.yardstick.column:
        return Curve(section.yardstick.name, YARDSTICK, False, False, values)
    label = name + " (ours)" * impl.startswith(OWN)
    return Curve(label, style_of(impl), name in section.choices, is_repeat, values)
