"""A section as a reader picks it: for one model or none, and for one size or all."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.findings import Line, Place, by_place, mean, stand
from narrowbench.reports.analysis.model_parts import ModelPart, line_sides, parts_of, weight_sides
from narrowbench.reports.analysis.sections import Section


@dataclass(frozen=True)
class View:
    model: PlannedModel | None
    places: list[Place]  # Empty for all of them.
    # A mean over the shapes, or a sum over the model's layers. Only of those that ran them all.
    times_us: dict[str, float]
    leaders: tuple[str, ...]  # The fastest choice, and those tied with it.
    lines: list[tuple[str, str]]  # What each is to the model, and its label in the section.


def views(section: Section, models: list[PlannedModel]) -> Iterator[View]:
    groups = by_place(filter(None, section.latest.values()))
    if groups[1:] and not any(isinstance(places[0], str) for places, _ in groups):
        groups.insert(0, ([], [line for _, lines in groups for line in lines]))
    for places, lines in groups:
        yield _view(section, None, places, lines, [("", _label(line)) for line in lines])
    for model in models if not section.is_huge else []:
        for part in parts_of(model, [section]):
            yield from _model_views(model, part)


def _view(
    section: Section,
    model: PlannedModel | None,
    places: list[Place],
    lines: list[Line],
    labels: list[tuple[str, str]],
) -> View:
    leaders: tuple[str, ...] = ()
    if any(name in line for line in lines for name in section.choices):
        leaders = stand(places, lines, section).leaders
        lines = [line for line in lines if leaders[0] in line]
    names = (name for name in section.columns if all(name in line for line in lines))
    times = {name: mean(lines, name, "time_us") or 0 for name in names}
    return View(model, places, times, leaders, labels)


def _model_views(model: PlannedModel, part: ModelPart) -> Iterator[View]:
    section, operation = part.section, part.section.operation
    labels: dict[Place, dict[object, str]] = defaultdict(dict)
    for label, sizes in zip(section.cells["line"], section.cells["sizes"], strict=True):
        labels[sizes[operation.axes[0]]][line_sides(operation, sizes)] = label
    sides = [weight_sides(operation, weight) for weight in part.weights]
    counts = [weight.count or model.layers for weight in part.weights]
    for size, by_sides in sorted(labels.items()):
        if not all(own in by_sides for own in sides):
            continue
        named = [(w.name, by_sides[own]) for w, own in zip(part.weights, sides, strict=True)]
        lines = [section.latest[label] for _, label in named]
        whole = {
            name: _sum(counts, [line[name] for line in lines])
            for name in section.columns
            if all(name in line for line in lines)
        }
        yield _view(section, model, [size], [whole], named)


def _sum(counts: list[int], rows: list[Row]) -> Row:
    """Sum rows, each times its count, into one that has what it takes to rank it."""

    def total(times: tuple[float, ...]) -> float:
        return sum(count * time for count, time in zip(counts, times, strict=True))

    return {
        "time_us": total(tuple(row["time_us"] for row in rows)),
        "round_times": list(map(total, zip(*(row["round_times"] for row in rows), strict=False))),
        **{name: [row[name] for row in rows] for name in ("run", "card")},
    }


def _label(line: Line) -> str:
    return str(next(iter(line.values()))["line"])
