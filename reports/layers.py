"""The time of a model's linear layers, for each number of tokens."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import pandas as pd

from harness.records.results import PlannedModel
from reports import figures
from reports.collate import Row, records
from reports.sections import OWN, SETTING, Section
from reports.table import Table

# Other products take 16-bit activations.
_QUANTISERS = {"fp8-gemm": "fp8-quant", "nvfp4-gemm": "nvfp4-quant"}
_BARE = "°"
# About where an FP8 product on a Hopper is no longer bound by memory, and so draws full power.
_LARGE_M = 256

Quantisers = dict[Hashable, float]


def model_tables(
    frame: pd.DataFrame, sections: list[Section], models: list[PlannedModel]
) -> list[Table]:
    quantisers = _fastest_quantisers(frame)
    # A suite's other operations already stand beside its main one.
    mains = {(s.first["suite"], s.setting, s.first["gpu"]) for s in sections if s.is_main}
    found = (
        _totals(model, section, quantisers)
        for model in models
        for section in sections
        if section.is_gemm and not section.has_split_shapes
        if section.is_main
        or (section.first["suite"], section.setting, section.first["gpu"]) not in mains
    )
    return [table for table in found if table.rows]


def _fastest_quantisers(frame: pd.DataFrame) -> Quantisers:
    fastest: Quantisers = {}
    for row in records(frame[frame["op"].isin(_QUANTISERS.values()) & frame["time_us"].notna()]):
        key, time_us = _activations(row, row["op"]), float(row["time_us"])
        fastest[key] = min(time_us, fastest.get(key, time_us))
    return fastest


def _activations(row: Row, op: str) -> tuple[Any, ...]:
    """A server can call only what is in its own environment."""
    fields = frozenset(field for field in row["variant"].split() if not field.startswith("scales="))
    return op, fields, *(row[name] for name in (*SETTING, "env", "m", "k"))


def _totals(model: PlannedModel, section: Section, quantisers: Quantisers) -> Table:
    weights = [(weight.n, weight.k) for weight in model.weights]
    if not section.weights >= set(weights):
        return Table("", [], [])
    by_m: dict[int, dict[tuple[int, int], dict[str, Row]]] = defaultdict(dict)
    for line in filter(None, section.measured.values()):
        row = next(iter(line.values()))
        if (row["n"], row["k"]) in weights:
            by_m[row["m"]][row["n"], row["k"]] = line
    choices = _choices(section)
    sums = {
        m: {
            name: total
            for name, columns in choices.items()
            if (
                total := _sum(
                    [lines.get(weight, {}) for weight in weights], columns, section, quantisers
                )
            )
        }
        for m, lines in sorted(by_m.items())
    }
    shown = [name for name in choices if any(name in totals for totals in sums.values())]
    bf16 = section.bf16 or ""
    rows = [
        [
            str(m),
            *(
                _cell(totals.get(name), None if name == bf16 else totals.get(bf16), model)
                for name in shown
            ),
        ]
        for m, totals in sums.items()
        if totals
    ]
    headers = [
        "M",
        *("BF16" if name == bf16 else name + " (ours)" * name.startswith(OWN) for name in shown),
    ]
    title = f"{model.name}, TP {model.tp_size}: {section.name}"
    return Table(title, headers, rows, range(len(headers)), _caption(model, section, rows))


def _choices(section: Section) -> dict[str, list[str]]:
    """By heading, the columns among which each layer takes the fastest."""
    ordered = sorted(section.columns, key=lambda name: name != section.bf16)
    choices = {name: [name] for name in ordered}
    by_env: dict[tuple[str, str], set[str]] = defaultdict(set)
    for line in section.measured.values():
        for name, row in line.items():
            if name in section.contenders:
                by_env[row["env"], row["run"]].add(name)
    for (env, run), names in by_env.items():
        is_repeated = sum(other == env for other, _ in by_env) > 1
        if len(names) > 1:
            choices[f"Best mix in {env}{f' (run {run})' * is_repeated}"] = sorted(names)
    return choices


def _sum(
    lines: list[dict[str, Row]], columns: list[str], section: Section, quantisers: Quantisers
) -> tuple[float, bool] | None:
    """Give one layer's µs, and whether that leaves out the quantising that it needs."""
    products, casts = 0.0, []
    for line in lines:
        rows = [line[name] for name in columns if name in line]
        if not rows:
            return None
        best = min(rows, key=lambda row: row["time_us"])
        products += best["time_us"]
        if op := _QUANTISERS.get(best["op"]):
            casts.append(quantisers.get(_activations(section.first | best, op)))
    return (products, True) if None in casts else (products + sum(filter(None, casts)), False)


def _cell(
    total: tuple[float, bool] | None, bf16: tuple[float, bool] | None, model: PlannedModel
) -> str:
    if total is None:
        return figures.ABSENT
    speedup = f" ({figures.ratio(bf16[0] / total[0])})" if bf16 else ""
    return f"{figures.figure(total[0] * model.layers / 1000)}{_BARE * total[1]}{speedup}"


def _caption(model: PlannedModel, section: Section, rows: list[list[str]]) -> str:
    parts = [
        f"Milliseconds on one GPU for the linear layers of all {model.layers} blocks, and the "
        "speedup over BF16. A sum includes quantising the activations where the product needs "
        "that, by the fastest cast measured in the same environment."
    ]
    if any(_BARE in cell for row in rows for cell in row):
        parts.append(f"{_BARE} No such cast was measured, so this sum leaves it out.")
    if any(int(row[0]) >= _LARGE_M for row in rows):
        advice = {
            "burst": "These are burst figures. Under steady load the power cap slows large M, and "
            "can change the order: check with --power sustained.",
            "sustained": "These are sustained figures, as large M runs in service.",
        }
        parts.append(advice.get(section.first["power"], ""))
    return " ".join(parts).strip()
