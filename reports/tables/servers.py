"""The rows of real servers, as they were measured."""

import statistics

from narrowbench.harness.records.operations.servers import SERVING, STEP
from narrowbench.harness.records.results import Measurement
from narrowbench.reports.analysis.advice.step_parts import device_us
from narrowbench.reports.results.load import Results
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_KEYS = ["Model", "Server", "Start"]


def server_tables(results: Results) -> list[Table]:
    """Tabulate the servers of runs that have no advice to show them."""
    models = {
        name: run.question.model
        for name, run in results.runs.items()
        if run.question and not run.has_advice
    }
    rows = [x for x in results.measurements if x.run in models and x.server and x.samples_us]
    rows.sort(key=lambda row: (models[row.run].lower(), row.env, len(row.impl), row.round))

    def cells(op: str) -> list[list[str]]:
        return [
            [
                models[row.run],
                row.impl,
                str(row.round),
                *map(str, row.parts.sizes.values()),
                *_times(row),
            ]
            for row in rows
            if row.op == op
        ]

    loads = [*_KEYS, "Users", "Tokens in", "Out", "Tokens a second", "First token, ms"]
    loads += ["Each token, ms", "Cache, tokens", "Start-up, s"]
    steps = [*_KEYS, "Sequences", "New tokens", "Context", "On the GPU, ms", "Wall clock, ms"]
    return [
        Table(
            "Under load",
            loads,
            cells(SERVING),
            range(2, len(loads)),
            "On dummy weights. Each user sends a new request as soon as the last is answered. A "
            "rate that never settled is given as the range of its last windows. Start-up "
            "includes any compiling." + _first_draw(results, rows),
        ),
        Table(
            "Single steps",
            steps,
            cells(STEP),
            range(2, len(steps)),
            "A prefill's wall clock runs from the request to its first token.",
        ),
    ]


def _first_draw(results: Results, rows: list[Measurement]) -> str:
    """Warn of the faults in the dummy weights of revision 1 that these rows had."""
    faults = set()
    for row in (row for row in rows if row.op_revision == 1):
        question = results.runs[row.run].question
        layers = {(x.kind, x.format) for x in question.layers} if question else set()
        if row.impl.startswith("sglang/") and any(format != "bf16" for _, format in layers):
            faults.add("SGLang's quantised ones were mostly zeros")
        elif any(kind == "moe" and format.startswith("fp8") for kind, format in layers):
            faults.add("vLLM's in FP8 sent a prompt's tokens to too few experts")
    warning = f" These dummy weights probably flatter a server: {', and '.join(sorted(faults))}."
    return warning * bool(faults)


def _times(row: Measurement) -> list[str]:
    time_us = statistics.median(row.samples_us)
    if not (row.latency and row.server):
        on_device = device_us(row) / 1e3 if row.kernels else None
        return [figures.figure(on_device), figures.figure(time_us / 1e3)]
    times = [max(row.samples_us), min(row.samples_us)] if row.notes else [time_us]
    return [
        " to ".join(figures.figure(1e6 / own) for own in times),
        *map(figures.figure, (row.latency.first_token_ms, row.latency.token_ms)),
        str(row.server.cache_tokens),
        f"{row.server.start_s:.0f}",
    ]
