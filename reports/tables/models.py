"""The sums over a model's layers, as tables."""

import itertools

import pandas as pd

from narrowbench.harness.records.results import PlannedModel, Weight
from narrowbench.reports.analysis.attention_sums import AttentionSums, Setup, Step, attention_sums
from narrowbench.reports.analysis.comparison_rules import OWN
from narrowbench.reports.analysis.model_sums import (
    ModelSums,
    SumColumn,
    Total,
    WholeSums,
    complete_sums,
    model_sums,
)
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_BARE = "°"
# About where an FP8 product on a Hopper is no longer bound by memory, and so draws full power.
_MANY_TOKENS = 256
_POWER_ADVICE = {
    "burst": "These are burst figures. Under steady load the power cap slows large M, and can "
    "change the order: check with --power sustained.",
    "sustained": "These are sustained figures, as large M runs in service.",
}


def model_tables(
    frame: pd.DataFrame, sections: list[Section], models: list[PlannedModel]
) -> list[Table]:
    return [
        _table(sums) if isinstance(sums, ModelSums) else _whole_table(sums)
        for sums in model_sums(frame, sections, models)
    ] + [
        _attention_table(sums, complete_sums(frame, sections, model))
        for model in models
        for sums in attention_sums(model, sections)
    ]


def _attention_table(sums: AttentionSums, others: WholeSums | None) -> Table:
    """Tabulate attention's sums, with the other layers' where the same setting has them."""
    setups = sorted({setup for own in sums.by_step.values() for setup in own})
    shared = set.intersection(*(set(setup.fields.split()) for setup in setups))
    beside = others.parts[0].section if others else None
    is_alike = beside and (beside.first["gpu"], beside.setting) == (sums.gpu, sums.setting)
    by_tokens = others.by_tokens if others and is_alike else {}

    def cell(step: Step, setup: Setup) -> str:
        if not (fastest := sums.by_step[step].get(setup)):
            return figures.ABSENT
        text = f"{figures.figure(fastest.time_us / 1000)} ({fastest.impl})"
        for choice, totals in by_tokens.get(step.m * step.q, {}).items():
            if choice.env == setup.env and choice.run in (None, setup.run):
                whole = _added([*totals, Total(fastest.time_us, lacks_quantiser=False)])
                text += f"; all layers {_cell(whole, None)}"
        return text

    def heading(setup: Setup) -> str:
        own = [pair for pair in setup.fields.split() if pair not in shared or "kv_format" in pair]
        is_repeated = len({other.run for other in setups if other.env == setup.env}) > 1
        return f"{' '.join(own)} in {setup.env}" + f" (run {setup.run})" * is_repeated

    rows = [[*map(str, step), *(cell(step, setup) for setup in setups)] for step in sums.by_step]
    headers = ["Sequences", "New tokens", "Context", *map(heading, setups)]
    count = sum(layer.count for layer in sums.model.attention)
    caption = (
        f"Milliseconds on one GPU for all {count} attention layers, with the fastest backend that "
        f"ran them all. {sums.setting}"
    ) + " All layers adds the best mix for the linear and expert layers." * bool(by_tokens)
    title = _title(sums.model, f"attention on {sums.gpu}")
    return Table(title, headers, rows, range(len(headers)), caption)


def _table(sums: ModelSums) -> Table:
    model, section, rows = sums.model, sums.section, []
    for tokens, totals in sums.by_tokens.items():
        base = next((total for c, total in totals.items() if c.kind == "yardstick"), None)
        cells = (
            _cell(totals.get(c), None if c.kind == "yardstick" else base) for c in sums.choices
        )
        rows.append([str(tokens), *cells])
    headers = [section.operation.axes[0].upper(), *(_heading(c, section) for c in sums.choices)]
    every = {tokens: list(own.values()) for tokens, own in sums.by_tokens.items()}
    caption = _caption(model, sums.weights, section, every)
    return Table(_title(model, section.name), headers, rows, range(len(headers)), caption)


def _whole_table(sums: WholeSums) -> Table:
    first, rows = sums.parts[0].section, []
    has_experts = ["experts" in part.weights[0].case for part in sums.parts]
    for tokens, by_choice in sums.by_tokens.items():
        totals = {choice: _added(own) for choice, own in by_choice.items()}
        base = next((total for c, total in totals.items() if c.kind == "yardstick"), None)
        rows.append([str(tokens)])
        for choice in sums.choices:
            cell = _cell(totals.get(choice), None if choice.kind == "yardstick" else base)
            if choice in totals and any(has_experts) and not all(has_experts):
                experts = _added(list(itertools.compress(by_choice[choice], has_experts)))
                cell += f", {experts.time_us / totals[choice].time_us:.0%} in experts"
            rows[-1].append(cell)
    headers = [first.operation.axes[0].upper(), *(_heading(c, first) for c in sums.choices)]
    title = _title(sums.model, " + ".join(part.section.name for part in sums.parts))
    weights = [weight for part in sums.parts for weight in part.weights]
    every = {m: list(map(_added, own.values())) for m, own in sums.by_tokens.items()}
    caption = _caption(sums.model, weights, first, every)
    return Table(title, headers, rows, range(len(headers)), caption)


def _added(totals: list[Total]) -> Total:
    return Total(sum(t.time_us for t in totals), any(t.lacks_quantiser for t in totals))


def _title(model: PlannedModel, work: str) -> str:
    return (
        f"{model.name}, TP {model.tp_size}{f', EP {model.ep_size}' * (model.ep_size > 1)}: {work}"
    )


def _heading(choice: SumColumn, section: Section) -> str:
    if choice.kind == "yardstick" and section.yardstick:
        return section.yardstick.name
    if choice.kind == "mix":
        return f"Best mix in {choice.env}{f' (run {choice.run})' * bool(choice.run)}"
    return choice.columns[0] + " (ours)" * choice.columns[0].startswith(OWN)


def _cell(total: Total | None, base: Total | None) -> str:
    if total is None:
        return figures.ABSENT
    speedup = f" ({figures.ratio(base.time_us / total.time_us)})" if base else ""
    return f"{figures.figure(total.time_us / 1000)}{_BARE * total.lacks_quantiser}{speedup}"


def _caption(
    model: PlannedModel, weights: list[Weight], section: Section, totals: dict[int, list[Total]]
) -> str:
    yardstick = section.yardstick
    kinds = dict.fromkeys("expert" if "experts" in w.case else "linear" for w in weights)
    parts = [
        f"Milliseconds on one GPU for all {' and '.join(kinds)} layers in its {model.layers} blocks"
        f"{f', and the speedup over {yardstick.name}' if yardstick else ''}. A sum includes "
        "quantising the activations where the product needs that, by the fastest cast measured in "
        "the same environment."
    ]
    if others := [f"{w.name} ({w.format})" for w in model.weights if w not in weights]:
        parts.append(f"Not in this sum: {', '.join(dict.fromkeys(others))}.")
    if model.ep_size > 1:
        parts.append("Communication between GPUs is left out.")
    if any(total.lacks_quantiser for own in totals.values() for total in own):
        parts.append(f"{_BARE} No such cast was measured, so this sum leaves it out.")
    if max(totals) >= _MANY_TOKENS:
        parts.append(_POWER_ADVICE.get(section.first["power"], ""))
    return " ".join(parts).strip()
