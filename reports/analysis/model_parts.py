"""Which sections of a report measured which layers of a model."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from narrowbench.harness.records.operations.description import Description
from narrowbench.harness.records.results import PlannedModel, Weight
from narrowbench.reports.analysis.sections import Section

Sides = tuple[int | str | None, ...]
# The fields that are not the model's. The parts of one sum agree on them.
_TRAFFIC = ("inputs", "routing")


@dataclass(frozen=True)
class ModelPart:
    """The layers that are one section's work. It has a line for each of them."""

    section: Section
    weights: list[Weight]
    format: str | None  # That the section measures.


def parts_of(model: PlannedModel, sections: list[Section]) -> list[ModelPart]:
    # A suite's other operations already stand beside its main one.
    mains = {(s.first["suite"], s.setting, s.first["gpu"]) for s in sections if s.is_main}
    return [
        part
        for part in _candidates(model, sections)
        if not absent(part) and not (section := part.section).has_split_shapes
        if section.is_main
        or (section.first["suite"], section.setting, section.first["gpu"]) not in mains
    ]


def lacking(model: PlannedModel, sections: list[Section]) -> Weight | None:
    """Give a layer that shows why no section has all of its share of the model, if none has."""
    gaps = [absent(part) for part in _candidates(model, sections)]
    return min(gaps, key=len, default=model.weights)[0] if all(gaps) else None


def absent(part: ModelPart) -> list[Weight]:
    operation = part.section.operation
    planned = part.section.sides
    return [weight for weight in part.weights if weight_sides(operation, weight) not in planned]


def line_sides(operation: Description, sizes: Mapping[str, int | str]) -> Sides:
    """Give every size but the number of tokens."""
    return tuple(map(sizes.get, operation.axes[1:]))


def weight_sides(operation: Description, weight: Weight) -> Sides:
    sides = zip(operation.weight or ("n", "k"), (weight.n, weight.k), strict=True)
    return line_sides(operation, weight.case | dict(sides))


def combinations(model: PlannedModel, parts: list[ModelPart]) -> Iterator[list[ModelPart]]:
    """Give each way in which several sections share the model.

    They must have one setting, and the same inputs.
    """
    groups: dict[tuple[str | None, ...], dict[str, list[ModelPart]]] = defaultdict(dict)
    for part in parts:
        # An unquantised model is summed as it would run in each format.
        form = None if _is_quantised(model) else part.format
        by_layers = groups[part.section.first["gpu"], part.section.setting, form]
        by_layers.setdefault(repr(part.weights), []).append(part)
    for by_layers in (found for found in groups.values() if len(found) > 1):
        for chosen in itertools.product(*by_layers.values()):
            fields = {pair for part in chosen for pair in part.section.first["fields"]}
            traffic = [name for name, _ in fields if name in _TRAFFIC]
            weights = [id(weight) for part in chosen for weight in part.weights]
            if len(set(traffic)) == len(traffic) and len(set(weights)) == len(weights):
                yield list(chosen)


def _candidates(model: PlannedModel, sections: list[Section]) -> Iterator[ModelPart]:
    for section in sections:
        operation, fields = section.operation, dict(section.first["fields"])
        formats = [name for name, ops in model.ops.items() if operation.name in ops]
        if not formats and (operation.weight is None or _is_quantised(model)):
            continue
        unnamed = {name: operation.fields[name][0] for name in operation.optional}
        usual, fields = (unnamed, unnamed | fields) if _is_quantised(model) else ({}, fields)
        form = fields.get("format", next(iter(formats), None))
        weights = [
            weight
            for weight in model.weights
            if not _is_quantised(model) or weight.format == form
            if ("experts" in weight.case) == ("experts" in operation.axes)
            if all(
                fields.get(name, value) == value for name, value in (usual | weight.case).items()
            )
        ]
        if weights:
            yield ModelPart(section, weights, form)


def _is_quantised(model: PlannedModel) -> bool:
    return any(weight.format != "bf16" for weight in model.weights)
