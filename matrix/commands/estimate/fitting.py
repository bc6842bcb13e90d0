"""Fit calibrations to results folders. This needs pandas and SciPy, which are slow to import."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from narrowbench.harness.records.results import Run
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models.truncation import checkpoint_of
from narrowbench.matrix.catalog.models.whole_model import whole_model
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.engines import TILES
from narrowbench.reports.analysis.advice.findings import LOSSY
from narrowbench.reports.analysis.advice.memory import pipeline_stages
from narrowbench.reports.analysis.advice.served_lines import advise
from narrowbench.reports.analysis.estimate.calibration import Calibration, StoredAdvice
from narrowbench.reports.analysis.estimate.fitting import Fitter
from narrowbench.reports.analysis.estimate.model import WholeModel
from narrowbench.reports.results.files import run_folders
from narrowbench.reports.results.load import Results, load_results

_DIGITS = 4


def calibrations_of(results: Results, known: list[Calibration]) -> list[Calibration]:
    """Fit one for each GPU in the results. `known` ones lend what was not measured."""
    catalog = load_engines()
    envs = (env for run in results.runs.values() for env in run.environments)
    engines = {env.name: (env.vendor, own) for env in envs if (own := catalog.engine_of(env))}
    if not engines:  # The ceilings and cuBLAS still tell something of a known kind of GPU.
        fits = (pair for item in known for pair in item.engines.items())
        engines = {env: (fit.vendor, catalog.engines[fit.vendor]) for env, fit in fits}
    order = list(catalog.engines)
    engines = dict(sorted(engines.items(), key=lambda pair: (order.index(pair[1][0]), pair[0])))
    found = Fitter(results, engines, _served_model, known).calibrations()
    return [replace(item, advice=_all_advice(results, item.gpu, known)) for item in found]


def fit_folder(folder: Path, known: list[Calibration]) -> Calibration:
    """Fit the one GPU of all the runs in a folder, at any depth."""
    results = load_results(run_folders(folder) or [folder])
    found = calibrations_of(results, known)
    if len(found) > 1:
        gpus = " and the ".join(item.gpu for item in found)
        raise UsageError(f"--on: {folder} has runs on the {gpus}; name a folder with one GPU's")
    if not found:
        raise UsageError(
            f"--on: {folder} has no lone kernels that were timed on a GPU by the default method"
        )
    return found[0]


def as_text(calibrations: list[Calibration]) -> str:
    """Give the file that ships, with a line for each kernel."""
    text = json.dumps(_rounded(list(map(asdict, calibrations))))
    return text.replace('}, "', '},\n"') + "\n"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _served_model(run: Run) -> WholeModel:
    if run.question is None:
        raise UsageError(f"run {run.run} has servers, but does not say of which model")
    checkpoint = checkpoint_of(run.question.model, run.question.files)
    return whole_model(checkpoint, checkpoint.on_one_gpu())


def _all_advice(results: Results, gpu: str, known: list[Calibration]) -> list[StoredAdvice]:
    """Give one for each question: from servers if there is such, and else the results' own."""
    every = [*(x for item in known if item.gpu == gpu for x in item.advice), *_advice(results, gpu)]
    every.sort(key=lambda item: item.is_from_servers)
    return list({(item.model, item.tp_size, item.env): item for item in every}.values())


def _advice(results: Results, gpu: str) -> Iterator[StoredAdvice]:
    for run in (run for run in results.runs.values() if run.has_advice and run.gpu == gpu):
        own = replace(results, measurements=[x for x in results.measurements if x.run == run.run])
        advice = advise(AdviceResults(own, run, load_engines().engines))
        # Without a server, nothing has added the pipeline stages that such a model needs.
        is_too_large = pipeline_stages(advice.model_bytes, advice.memory_bytes or 1) > 1
        for engine in advice.engines:
            needs_path = advice.needs_path or TILES in engine.advised.choices
            if advice.ep_size > 1 or needs_path or (is_too_large and engine.pp_size == 1):
                continue
            lossy = engine.launch(LOSSY)
            yield StoredAdvice(
                model=advice.model,
                tp_size=advice.tp_size,
                env=engine.env,
                command=engine.command,
                is_from_servers=bool(engine.advised.served),
                is_within_noise=engine.advised.is_gain_sure is False,
                lossy_command=lossy.command if lossy and lossy.is_gain_sure else None,
            )
