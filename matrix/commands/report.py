"""`narrowbench report`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowbench.harness.records.results import PlannedModel
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.commands.advise.files import advice_files
from narrowbench.matrix.commands.estimate.page import page_parts
from narrowbench.reports.analysis.attention_sums import attention_sums
from narrowbench.reports.analysis.baselines import require_baselines
from narrowbench.reports.analysis.model_parts import lacking
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.render import render, write_reports
from narrowbench.reports.results.load import Results, load_results
from narrowbench.reports.results.run_sets import members
from narrowbench.reports.results.subset import of_impls, of_suites

_USUAL_TP_SIZES = [1, 2, 4, 8]
_AFTER_ADVICE = (
    "The report below ranks the kernels of one layer by their time on the device. The advice above "
    "is for the whole model, so where they differ, take your flags from the advice."
)


def open_report(
    folders: list[Path],
    baselines: list[str],
    asked: list[PlannedModel] | None = None,
    *,
    needs_samples: bool = True,
    suites: list[str] | None = None,
    impls: list[str] | None = None,
) -> Report:
    """Load results folders as a report.

    Without models, given or stored, a built-in one is summed if all its weights were run.
    """
    results = load_results(folders, may_abridge=not needs_samples)
    results = of_impls(of_suites(results, suites or []), impls or [])
    require_baselines(baselines, results.measurements)
    stored = [model for run in results.runs.values() for model in run.models]
    chosen = asked or stored or _built_in_models(results)
    return Report(results, baselines, [m for i, m in enumerate(chosen) if m not in chosen[:i]])


def _built_in_models(results: Results) -> list[PlannedModel]:
    sizes = {size for row in results.measurements for size in row.case.values()}
    experts = [row.case for row in results.measurements if row.op == "moe"]
    suites = {row.suite for row in results.measurements}
    named = [name for key, suite in load_suites().items() if key in suites for name in suite.models]
    return [
        *lookup.planned(named, [], []),
        *lookup.built_in_among(sizes, _USUAL_TP_SIZES),
        *lookup.built_in_with_experts(experts, _USUAL_TP_SIZES),
    ]


@contextmanager
def _without_collector() -> Iterator[None]:
    """Turn the garbage collector off for a while.

    A large report has millions of objects and little garbage, and the collector would double its
    time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collector()
def report(
    folders: list[Path],
    formats: list[str],
    out: Path | None,
    baselines: list[str],
    model_names: list[str],
    tp_sizes: list[int],
    ep_sizes: list[int],
    suites: list[str] | None = None,
    impls: list[str] | None = None,
) -> None:
    if out is None and len(formats) > 1:
        raise UsageError("several formats need --out")
    if (tp_sizes or ep_sizes) and not model_names:
        raise UsageError(f"--{'tp' if tp_sizes else 'ep'}-sizes needs --models")
    asked = lookup.planned(model_names, tp_sizes, ep_sizes)
    folders = [folder.expanduser() for folder in folders]
    opened = open_report(
        folders, baselines, asked, needs_samples="html" in formats, suites=suites, impls=impls
    )
    for model in asked:
        has_attention = any(attention_sums(model, opened.sections))
        if not has_attention and (weight := lacking(model, opened.sections)):
            form = f", in {weight.format}" * (weight.format != "bf16")
            raise UsageError(
                f"--models: the results lack {model.name}'s weight {weight.n}x{weight.k} "
                f"(N x K) at TP {model.tp_size}{form}"
            )
    for warning in opened.results.warnings:
        terminal.warn(warning)
    results = opened.results
    asked_in = {results.folders[run.run] for run in results.runs.values() if run.has_advice}
    advised = [*dict.fromkeys(own for top in folders for own in members(top) if own in asked_in)]
    estimates = page_parts(opened) if "html" in formats else []
    if out is None:
        shown = advised if formats[0] in ("md", "summary") else []
        found = (advice_files(folder, has_details=formats[0] == "md") for folder in shown)
        if texts := [files["advice.md"] for files in found if files]:
            opening = "\n".join([*texts, _AFTER_ADVICE, "\n"])
            sys.stdout.buffer.write(opening.encode(errors="replace"))
        sys.stdout.buffer.write(render(opened, formats[0], estimates).encode(errors="replace"))
        return
    advice = advice_files(advised[0]) if advised and len(results.runs) == 1 else {}
    for path in write_reports(opened, formats, out := out.expanduser(), advice, estimates):
        terminal.say(f"Report: {path}")
    for name in advice:
        terminal.say(f"Advice: {out / name}")
    if advised and len(results.runs) > 1:
        terminal.say("Advice is written for one run at a time; without --out, all is printed.")
