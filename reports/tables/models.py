"""The sums over a model's layers, as tables."""

import pandas as pd

from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.model_sums import Choice, ModelSums, Total, model_sums
from narrowbench.reports.analysis.sections import OWN, Section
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
    return list(map(_table, model_sums(frame, sections, models)))


def _table(sums: ModelSums) -> Table:
    model, section, rows = sums.model, sums.section, []
    for tokens, totals in sums.by_tokens.items():
        base = next((total for c, total in totals.items() if c.kind == "yardstick"), None)
        cells = (
            _cell(totals.get(c), None if c.kind == "yardstick" else base) for c in sums.choices
        )
        rows.append([str(tokens), *cells])
    headers = [section.operation.axes[0].upper(), *(_heading(c, section) for c in sums.choices)]
    title = f"{model.name}, TP {model.tp_size}: {section.name}"
    return Table(title, headers, rows, range(len(headers)), _caption(sums))


def _heading(choice: Choice, section: Section) -> str:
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


def _caption(sums: ModelSums) -> str:
    yardstick = sums.section.yardstick
    parts = [
        f"Milliseconds on one GPU for the linear layers of all {sums.model.layers} blocks"
        f"{f', and the speedup over {yardstick.name}' if yardstick else ''}. A sum includes "
        "quantising the activations where the product needs that, by the fastest cast measured in "
        "the same environment."
    ]
    if any(total.lacks_quantiser for own in sums.by_tokens.values() for total in own.values()):
        parts.append(f"{_BARE} No such cast was measured, so this sum leaves it out.")
    if max(sums.by_tokens) >= _MANY_TOKENS:
        parts.append(_POWER_ADVICE.get(sums.section.first["power"], ""))
    return " ".join(parts).strip()
