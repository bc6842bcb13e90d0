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
_BF16 = "BF16"
_BARE = "°"
# About where an FP8 product on a Hopper is no longer bound by memory, and so draws full power.
_LARGE_M = 256

Quantisers = dict[Hashable, float]
# One block's µs, and whether that leaves out the quantising that it needs.
Total = tuple[float, bool]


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
    casts = frame[frame["op"].isin(_QUANTISERS.values()) & frame["time_us"].notna()]
    # Of a cast that several runs measured, the latest counts, and not the luckiest.
    for row in records(casts.drop_duplicates([*SETTING, "op", "case", "env", "impl"], keep="last")):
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
    sums: dict[int, dict[str, Total]] = defaultdict(dict)
    for m, lines in sorted(by_m.items()):
        layer = [lines.get(weight, {}) for weight in weights]
        for name, columns in choices.items():
            if total := _sum(layer, columns, section, quantisers):
                sums[m][name] = total

    shown = [name for name in choices if any(name in totals for totals in sums.values())]
    rows = []
    for m, totals in sums.items():
        bases = (None if name == _BF16 else totals.get(_BF16) for name in shown)
        rows.append([str(m), *map(_cell, map(totals.get, shown), bases, [model] * len(shown))])
    title, caption = (
        f"{model.name}, TP {model.tp_size}: {section.name}",
        _caption(model, section, rows),
    )
    return Table(title, ["M", *shown], rows, range(len(shown) + 1), caption)


def _choices(section: Section) -> dict[str, list[str]]:
    """By heading, the columns among which each layer takes the fastest."""
    choices = {_BF16: [section.bf16]} if section.bf16 else {}
    for name in (name for name in section.columns if name != section.bf16):
        choices[name + " (ours)" * name.startswith(OWN)] = [name]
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
) -> Total | None:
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


def _cell(total: Total | None, bf16: Total | None, model: PlannedModel) -> str:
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
