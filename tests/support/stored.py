"""Write small results folders, and read the tables of a Markdown report."""

from dataclasses import fields, replace

from markdown_it import MarkdownIt

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import METHODS, Measurement, PlannedEnvironment, Run
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.render import render

GPU_METHOD = METHODS["cuda"]


def row(impl, time_us, m=64, **changes):
    case = {"m": m, "n": 4096, "k": 4096, "scales": "float32"}
    cell = Cell(env="env-1", suite="fp8-gemm", op="fp8-gemm", case=case, impl=impl)
    measured = {
        "status": "ok",
        "samples_us": [time_us / 2, time_us, time_us * 10] if time_us else [],
        "op_revision": 1,
        "input_digest": f"digest{m}",
        "flops": 2 * m * 4096 * 4096,
        "bytes_moved": 1_000_000,
        "math_dtype": "fp8",
        "kernel_error": 0.00166,
        "format_error": 0.037,
    }
    return replace(Measurement.pending(cell, GPU_METHOD, "run"), **measured | changes)


def rounds(impl, times_us, m=64, **changes):
    return [row(impl, time, m, round=turn + 1, **changes) for turn, time in enumerate(times_us)]


def write(folder, rows, processes=(), run="run", **changes):
    folder.mkdir(exist_ok=True)
    envs = dict.fromkeys(item.env for item in rows)
    header = Run(
        run=run,
        started="2026-01-01T00:00:00+00:00",
        narrowbench_version="0.1.0",
        narrowbench_commit=None,
        harness_digest="0" * 64,
        device="cuda",
        gpu="Test GPU",
        method=GPU_METHOD,
        environments=[
            PlannedEnvironment(
                name=env,
                vendor=env.partition("-")[0],
                version=env.partition("-")[2].partition("+")[0],
                lock_digest="1",
                libraries=["lib"],
            )
            for env in envs
        ],
        plan=[Cell(**{f.name: getattr(item, f.name) for f in fields(Cell)}) for item in rows],
    )
    jsonl.append(folder / "run.jsonl", replace(header, **changes))
    for record in (*processes, *rows):
        jsonl.append(folder / "rows.jsonl", replace(record, run=run))
    return folder


def markdown_of(*folders):
    return render(open_report(list(folders), []), "md")


def tables(markdown, plain=True):
    """Parse as GitHub would. Gives, for each title, its tables as lists of dicts."""
    found, title, rows, previous = {}, None, None, None
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "html_block" and "<summary>" in token.content:
            title = token.content.split("<summary>")[1].split("</summary>")[0]
        elif token.type == "table_open":
            rows = []
        elif token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and not token.content.startswith("!["):
            has_markup = {child.type for child in token.children} - {"text", "softbreak"}
            assert not (plain and has_markup), token.content
            text = "".join(child.content for child in token.children)
            if previous == "heading_open":
                title = text
            elif previous in ("th_open", "td_open"):
                rows[-1].append(text)
        elif token.type == "table_close":
            table = [dict(zip(rows[0], cells, strict=True)) for cells in rows[1:]]
            found.setdefault(title, []).append(table)
        previous = token.type
    return found
