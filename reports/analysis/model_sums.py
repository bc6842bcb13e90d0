"""The time of a model's linear layers, for each number of tokens."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.collate import Row, records
from narrowbench.reports.analysis.sections import SETTING, Section

Quantisers = dict[Hashable, float]


@dataclass(frozen=True)
class Choice:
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
    model: PlannedModel
    section: Section
    choices: list[Choice]
    by_tokens: dict[int, dict[Choice, Total]]


def model_sums(
    frame: pd.DataFrame, sections: list[Section], models: list[PlannedModel]
) -> list[ModelSums]:
    quantisers = _fastest_quantisers(frame)
    # A suite's other operations already stand beside its main one.
    mains = {(s.first["suite"], s.setting, s.first["gpu"]) for s in sections if s.is_main}
    found = (
        _sums(model, section, quantisers)
        for model in models
        for section in sections
        if section.weights >= set(_weights(model)) and not section.has_split_shapes
        if section.is_main
        or (section.first["suite"], section.setting, section.first["gpu"]) not in mains
    )
    return [sums for sums in found if sums.by_tokens]


def _weights(model: PlannedModel) -> list[tuple[int, ...]]:
    return [(weight.n, weight.k) for weight in model.weights]


def _fastest_quantisers(frame: pd.DataFrame) -> Quantisers:
    fastest: Quantisers = {}
    ops = {describe(op).quantiser for op in frame["op"].unique()}
    casts = frame[frame["op"].isin(ops) & frame["time_us"].notna()]
    # Of a cast that several runs measured, the latest counts, and not the luckiest.
    for row in records(casts.drop_duplicates([*SETTING, "op", "case", "env", "impl"], keep="last")):
        key, time_us = _activations(row, row["op"]), float(row["time_us"])
        fastest[key] = min(time_us, fastest.get(key, time_us))
    return fastest


def _activations(row: Row, quantiser: str) -> Hashable:
    """A server can call only what is in its own environment."""
    fields = tuple(pair for pair in row["fields"] if pair[0] in describe(quantiser).fields)
    sizes = tuple(map(row["sizes"].get, describe(row["op"]).activations or ()))
    return quantiser, fields, sizes, *(row[name] for name in (*SETTING, "env"))


def _sums(model: PlannedModel, section: Section, quantisers: Quantisers) -> ModelSums:
    lines: dict[int, dict[tuple[int, ...], dict[str, Row]]] = defaultdict(dict)
    for line in filter(None, section.measured.values()):
        sizes = next(iter(line.values()))["sizes"]
        lines[sizes[section.operation.axes[0]]][section.weight_of(sizes)] = line
    choices = list(_choices(section))
    sums: dict[int, dict[Choice, Total]] = defaultdict(dict)
    for tokens, by_weight in sorted(lines.items()):
        block = [by_weight.get(weight, {}) for weight in _weights(model)]
        for choice in choices:
            if total := _sum(block, model.layers, choice, section, quantisers):
                sums[tokens][choice] = total
    kept = [choice for choice in choices if any(choice in totals for totals in sums.values())]
    return ModelSums(model, section, kept, dict(sums))


def _choices(section: Section) -> Iterator[Choice]:
    first = [section.yardstick.column] if section.yardstick else []
    yield from (Choice("yardstick", (name,)) for name in first)
    yield from (Choice("kernel", (name,)) for name in section.columns if name not in first)
    by_env: dict[tuple[str, str], set[str]] = defaultdict(set)
    for line in section.measured.values():
        for name, row in line.items():
            if name in section.contenders:
                by_env[row["env"], row["run"]].add(name)
    for (env, run), names in by_env.items():
        is_repeated = sum(other == env for other, _ in by_env) > 1
        if len(names) > 1:
            yield Choice("mix", tuple(sorted(names)), env, run if is_repeated else None)


def _sum(
    block: list[dict[str, Row]],
    count: int,
    choice: Choice,
    section: Section,
    quantisers: Quantisers,
) -> Total | None:
    products, casts = 0.0, []
    for line in block:
        rows = [line[name] for name in choice.columns if name in line]
        if not rows:
            return None
        best = min(rows, key=lambda row: row["time_us"])
        products += best["time_us"]
        if op := describe(best["op"]).quantiser:
            casts.append(quantisers.get(_activations(section.first | best, op)))
    is_bare = None in casts
    return Total(count * (products + (0 if is_bare else sum(filter(None, casts)))), is_bare)
