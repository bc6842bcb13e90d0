"""The time of a model's linear and expert layers, for each number of tokens."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.results import PlannedModel, Weight
from narrowbench.reports.analysis.collate import Row, as_ranked, records
from narrowbench.reports.analysis.comparison_rules import competes
from narrowbench.reports.analysis.model_parts import (
    ModelPart,
    Sides,
    combinations,
    line_sides,
    parts_of,
    weight_sides,
)
from narrowbench.reports.analysis.sections import JUDGED, SETTING, Section

Quantisers = dict[Hashable, float]
# How often a layer runs, and its rows by column.
Counted = tuple[int, dict[str, Row]]


@dataclass(frozen=True)
class SumColumn:
    """Each layer takes the fastest of these columns."""

    kind: Literal["yardstick", "kernel", "mix"]
    columns: tuple[str, ...]
    env: str | None = None  # Of a mix.
    run: str | None = None  # Of a mix whose environment is in several runs.


@dataclass(frozen=True)
class Total:
    time_us: float  # Of every block.
    lacks_quantiser: bool


@dataclass(frozen=True)
class ModelSums:
    """The summed times of the layers that one section measured."""

    model: PlannedModel
    section: Section
    weights: list[Weight]
    choices: list[SumColumn]
    by_tokens: dict[int, dict[SumColumn, Total]]


@dataclass(frozen=True)
class WholeSums:
    """The summed times of several sections, such as a dense one and the experts.

    Each has a total of its own.
    """

    model: PlannedModel
    parts: list[ModelPart]
    choices: list[SumColumn]
    by_tokens: dict[int, dict[SumColumn, list[Total]]]


def model_sums(
    frame: pd.DataFrame, sections: list[Section], models: list[PlannedModel]
) -> list[WholeSums | ModelSums]:
    quantisers = _fastest_quantisers(frame)
    found: list[WholeSums | ModelSums] = []
    for model in models:
        parts = parts_of(model, sections)
        found += [_whole(model, chosen, quantisers) for chosen in combinations(model, parts)]
        found += [_sums(model, part, quantisers) for part in parts]
    return [sums for sums in found if sums.by_tokens]


def complete_sums(
    frame: pd.DataFrame, sections: list[Section], model: PlannedModel
) -> WholeSums | None:
    """Give the sums over every linear and expert layer, if the report has just one such."""
    parts = parts_of(model, sections)
    complete = [
        chosen
        for chosen in (*combinations(model, parts), *([part] for part in parts))
        if sum(len(part.weights) for part in chosen) == len(model.weights)
    ]
    return _whole(model, complete[0], _fastest_quantisers(frame)) if len(complete) == 1 else None


def _fastest_quantisers(frame: pd.DataFrame) -> Quantisers:
    fastest: Quantisers = {}
    ops = {describe(op).quantiser for op in frame["op"].unique()}
    casts = as_ranked(frame[frame["op"].isin(ops)])
    casts = casts[casts["status"].isin(JUDGED) & casts["impl"].map(competes).astype(bool)]
    # Of a cast that several runs judged, the latest counts, and not the luckiest.
    casts = casts.drop_duplicates([*SETTING, "op", "case", "env", "impl"], keep="last")
    for row in records(casts[casts["status"] == "ok"]):
        key, time_us = _activations(row, row["op"]), float(row["time_us"])
        fastest[key] = min(time_us, fastest.get(key, time_us))
    return fastest


def _activations(row: Row, quantiser: str) -> Hashable:
    """Give the key that matches a product with the cast of its activations.

    A server can call only what is in its own environment.
    """
    fields = tuple(pair for pair in row["fields"] if pair[0] in describe(quantiser).fields)
    sizes = tuple(map(row["sizes"].get, describe(row["op"]).activations or ()))
    return quantiser, fields, sizes, *(row[name] for name in (*SETTING, "env"))


def _sums(model: PlannedModel, part: ModelPart, quantisers: Quantisers) -> ModelSums:
    choices = list(_choices(part.section))
    sums: dict[int, dict[SumColumn, Total]] = defaultdict(dict)
    for tokens, layers in _layers(model, part).items():
        for choice in choices:
            if total := _sum(layers, choice.columns, part.section, quantisers):
                sums[tokens][choice] = total
    kept = [choice for choice in choices if any(choice in totals for totals in sums.values())]
    return ModelSums(model, part.section, part.weights, kept, dict(sums))


def _whole(model: PlannedModel, parts: list[ModelPart], quantisers: Quantisers) -> WholeSums:
    columns = [_columns_by_choice(part.section) for part in parts]
    layers = [_layers(model, part) for part in parts]
    choices = [choice for choice in columns[0] if all(choice in own for own in columns)]
    sums: dict[int, dict[SumColumn, list[Total]]] = defaultdict(dict)
    for tokens, choice in itertools.product(layers[0], choices):
        totals = [
            _sum(own[tokens], names[choice], part.section, quantisers) if tokens in own else None
            for part, own, names in zip(parts, layers, columns, strict=True)
        ]
        if all(totals):
            sums[tokens][choice] = list(filter(None, totals))
    kept = [choice for choice in choices if any(choice in totals for totals in sums.values())]
    return WholeSums(model, parts, kept, dict(sums))


def _columns_by_choice(section: Section) -> dict[SumColumn, list[str]]:
    """Group a section's columns: the yardstick's, and each environment's.

    Sections share no more than that.
    """
    found = {SumColumn("yardstick", ()): [*section.yardstick.columns]} if section.yardstick else {}
    rows = {name: row for line in section.measured.values() for name, row in line.items()}
    runs = {(row["env"], row["run"]) for row in rows.values()}
    for name, row in rows.items():
        if not describe(row["op"]).yardstick and competes(row["impl"]):
            is_repeated = sum(env == row["env"] for env, _ in runs) > 1
            choice = SumColumn("mix", (), row["env"], row["run"] if is_repeated else None)
            found.setdefault(choice, []).append(name)
    return found


def _layers(model: PlannedModel, part: ModelPart) -> dict[int, list[Counted]]:
    """Give each layer's count and its line of rows, by the number of tokens."""
    operation = part.section.operation
    lines: dict[int, dict[Sides, dict[str, Row]]] = defaultdict(dict)
    for line in filter(None, part.section.measured.values()):
        sizes = next(iter(line.values()))["sizes"]
        lines[sizes[operation.axes[0]]][line_sides(operation, sizes)] = line
    return {
        tokens: [
            (weight.count or model.layers, by_sides.get(weight_sides(operation, weight), {}))
            for weight in part.weights
        ]
        for tokens, by_sides in sorted(lines.items())
    }


def _choices(section: Section) -> Iterator[SumColumn]:
    if yardstick := section.yardstick:
        yield SumColumn("yardstick", yardstick.columns)
    named = yardstick.column if yardstick else None
    yield from (SumColumn("kernel", (name,)) for name in section.columns if name != named)
    by_env: dict[tuple[str, str], set[str]] = defaultdict(set)
    for line in section.measured.values():
        for name, row in line.items():
            if name in section.choices:
                by_env[row["env"], row["run"]].add(name)
    for (env, run), names in by_env.items():
        is_repeated = sum(other == env for other, _ in by_env) > 1
        if len(names) > 1:
            yield SumColumn("mix", tuple(sorted(names)), env, run if is_repeated else None)


def _sum(
    layers: list[Counted], columns: Sequence[str], section: Section, quantisers: Quantisers
) -> Total | None:
    def cast_us(row: Row) -> float | None:
        operation = describe(row["op"])
        if operation.quantiser:
            return quantisers.get(_activations(section.first | row, operation.quantiser))
        return None if operation.has_unmeasured_cast else 0.0

    products, casts, is_bare = 0.0, 0.0, False
    for count, line in layers:
        rows = [line[name] for name in columns if name in line]
        if not rows:
            return None
        best = min(rows, key=lambda row: row["time_us"] + (cast_us(row) or 0))
        products += count * best["time_us"]
        casts += count * (cast_us(best) or 0)
        is_bare |= cast_us(best) is None
    return Total(products + (0 if is_bare else casts), is_bare)
