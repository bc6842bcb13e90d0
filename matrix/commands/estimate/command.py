"""Estimate a checkpoint on a GPU, and show that."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models.context_length import require_within_context
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.parts import SplitError
from narrowbench.matrix.catalog.models.whole_model import unsized, whole_model
from narrowbench.matrix.commands.estimate.calibrations import (
    UnmeasuredGpuError,
    find_calibration,
    published,
)
from narrowbench.reports.analysis.estimate.calibration import Calibration
from narrowbench.reports.analysis.estimate.findings import Estimator, ModelEstimate
from narrowbench.reports.analysis.estimate.model import WholeModel
from narrowbench.reports.results.names import is_in
from narrowbench.reports.tables import estimate as tables
from narrowbench.reports.tables.estimate_answer import gpus_needed, memory_needed
from narrowbench.reports.tables.table import Table


def named_gpus(texts: list[str]) -> list[str]:
    """Give each GPU or folder of --on once. Commas part them, except in a folder's name."""
    parts = ([text] if Path(text).expanduser().is_dir() else text.split(",") for text in texts)
    return list(dict.fromkeys(part for own in parts for part in own))


def gpu_for(text: str, checkpoint: Checkpoint, traffic: Traffic) -> Calibration:
    """Find what --on names. For a GPU with no times, the error says what fits."""
    try:
        return find_calibration(text)
    except UnmeasuredGpuError as error:
        cause, how = error.args
        with suppress(UsageError):  # It would be about a GPU that the user did not name.
            cause += f"\n{_what_fits(text, checkpoint, traffic)}"
        raise UsageError(f"{cause}\n{how}") from None


def _what_fits(text: str, checkpoint: Checkpoint, traffic: Traffic) -> str:
    """Say what memory it takes, and how many GPUs if the name has their size."""
    gpu = published()[0]
    needed = memory_needed(estimate(checkpoint, gpu, [], traffic, [1], with_formats=False)[0])
    if not (size := re.search(r"(?<!\d)([1-9]\d{0,2}) ?gi?b", text.lower())):
        return f"{needed} For the number of GPUs, add their memory, as in --on a100-80gb."
    sized = replace(gpu, memory_bytes=int(size[1]) << 30)
    found, _ = estimate(checkpoint, sized, [], traffic, [], with_formats=False)
    reserve = f"Each is taken to have {size[1]} GiB, and the engines' reserves on the {gpu.gpu}."
    return " ".join([needed, *gpus_needed(found), reserve])


def estimate(
    checkpoint: Checkpoint,
    gpu: Calibration,
    names: list[str],
    traffic: Traffic,
    tp_sizes: list[int],
    *,
    with_formats: bool = True,
) -> tuple[ModelEstimate, list[str]]:
    """Estimate it under the named engines, or all. Say too why any of those is left out."""

    share = functools.cache(functools.partial(_share, checkpoint))
    for tp_size in tp_sizes or [1]:
        if not share(tp_size, 1) and not share(tp_size, tp_size):
            raise UsageError(_why_unservable(checkpoint, tp_size))
    require_within_context(checkpoint.name, checkpoint.most_tokens, traffic)
    estimator = Estimator(share, gpu, load_engines().engines, traffic, sorted(set(tp_sizes)))
    obstacles = {env: _obstacle(estimator, checkpoint, env) for env in _envs(gpu, names)}
    reasons = [f"{env} {why}" for env, why in obstacles.items() if why]
    if reasons and (names or all(obstacles.values())):
        raise UsageError(f"no estimate for {checkpoint.name}: {'; '.join(reasons)}")
    found = ModelEstimate(
        model=checkpoint.name,
        gpu=gpu.gpu,
        traffic=traffic,
        has_given_sizes=bool(tp_sizes),
        engines=[
            estimator.engine(env, with_formats=with_formats)
            for env, why in obstacles.items()
            if not why
        ],
    )
    return found, reasons


def _share(checkpoint: Checkpoint, tp_size: int, ep_size: int) -> WholeModel | None:
    try:
        found = checkpoint.on_one_gpu(tp_size, ep_size)
    except SplitError:
        return None
    if found.unservable:
        return None
    model = whole_model(checkpoint, found)
    if parts := unsized(model):
        raise UsageError(f"no estimate for {model.name}: it would leave out {'; '.join(parts)}")
    return model


def _why_unservable(checkpoint: Checkpoint, tp_size: int) -> str:
    """Give the reason, without the --ep-sizes that would not help. A SplitError gives its own."""
    reason = checkpoint.on_one_gpu(tp_size).unservable or ""
    return f"{checkpoint.name}: {reason.partition('; --ep-sizes')[0]}"


def _envs(gpu: Calibration, names: list[str]) -> list[str]:
    for name in names:
        if not any(is_in(name, env) for env in gpu.engines):
            raise UsageError(
                f"{name!r} is not an engine that was measured on the {gpu.gpu}; those are "
                f"{' and '.join(gpu.engines)}. For several GPUs, repeat --on"
            )
    if not gpu.engines:
        raise UsageError(f"no engine has been measured on the {gpu.gpu}")
    named = [env for name in names for env in gpu.engines if is_in(name, env)]
    return list(dict.fromkeys(named or gpu.engines))


def _obstacle(estimator: Estimator, checkpoint: Checkpoint, env: str) -> str | None:
    engine = estimator.engines[estimator.gpu.engines[env].vendor]
    if feature := load_engines().refusal(engine, checkpoint):
        return f"does not load {feature}"
    if kernels := estimator.lacking(env):
        return f"has no times on the {estimator.gpu.gpu} for these layers: {', '.join(kernels)}"
    return None


def show(estimates: list[tuple[ModelEstimate, list[str]]], form: str) -> None:
    """Show each GPU's estimate."""
    every = [found for found, _ in estimates]
    for reason in dict.fromkeys(reason for _, reasons in estimates for reason in reasons):
        terminal.warn(f"{reason}, so that engine is left out")
    if form == "json":
        engines = (engine for found in every for engine in found.engines)
        print(json.dumps([asdict(x) for engine in engines for x in engine.entries], indent=2))
        notes = (line for x in every for line in (*tables.accuracy(x), *tables.limits(x)))
        for line in dict.fromkeys(["These are estimates.", *notes]):
            terminal.say(line)
        return
    for block in (block for found in every for block in tables.screen(found)):
        if isinstance(block, Table):
            terminal.show_tables([block])
        else:
            terminal.show_text(block)
