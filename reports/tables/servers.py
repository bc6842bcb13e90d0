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
    """Warn if any of these rows had the zeros that SGLang's dummy weights were in revision 1."""
    old = (row for row in rows if row.op_revision == 1 and row.impl.startswith("sglang/"))
    questions = filter(None, (results.runs[row.run].question for row in old))
    has_zeros = any(layer.format != "bf16" for own in questions for layer in own.layers)
    warning = " SGLang's quantised dummy weights were mostly zeros, which probably flatters it."
    return warning * has_zeros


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
