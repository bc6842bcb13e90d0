"""Put what `advise` can print, and the servers that it would start, to the engine's own parser."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from narrowbench.harness.adapters import HOPPER, engine
from narrowbench.harness.adapters.common import dummy_weights
from narrowbench.harness.fake_gpu.device import CudaMeansCpu, pretend_gpu
from narrowbench.harness.fake_gpu.driver import ensure_driver
from narrowbench.harness.fake_gpu.launches import Launches
from narrowbench.harness.records.job import Clause
from narrowbench.harness.records.servers import ServerJob
from narrowbench.harness.worker.contract.adapter_calls import clause_of, contract_hooks
from narrowbench.harness.worker.serving.dummy_model import write_model


def check_flags(
    vendor: str,
    lines: dict[str, list[str]],
    variables: list[str],
    jobs: dict[str, Any],
    checkpoints: dict[str, tuple[Any, bool]],
) -> Iterator[Clause]:
    """Check each command line, variable, job and checkpoint with the engine's own code.

    `lines` and `jobs` are by the words that stand for them in the result.
    """
    own = engine.load_engine(vendor)
    os.environ.update(own.variables)
    ensure_driver()
    pretend_gpu(HOPPER)
    with CudaMeansCpu():
        if hooks := contract_hooks(vendor):
            hooks.set_up(Launches())
        for name, arguments in lines.items():
            yield clause_of("flags", vendor, functools.partial(parsed, own, name, arguments))
        for name in variables:
            yield clause_of("variables", vendor, functools.partial(known, own, name))
        for name, fields in jobs.items():
            yield clause_of("servers", vendor, functools.partial(_accepted, own, name, fields))
        yield clause_of("servers", vendor, functools.partial(_watched, own))
        for name, (fields, is_refused) in checkpoints.items():
            attempt = functools.partial(_agreed, own, name, fields, is_refused=is_refused)
            yield clause_of("checkpoints", vendor, attempt)


def parsed(own: engine.Engine, name: str, arguments: list[str]) -> list[str]:
    with _refusals(name):
        own.parse(arguments)
    return [name]


def known(own: engine.Engine, variable: str) -> list[str]:
    if not own.reads_variable(variable):
        raise ValueError(f"the engine does not read {variable}")
    return [variable]


def _configured(own: engine.Engine, name: str, fields: dict[str, Any]) -> Any:
    job, model = ServerJob(**fields), Path(name.rpartition("/")[2]).absolute()
    write_model(job.files, model)
    return own.configure([*own.dummy_server(model, 8000, "key"), *job.arguments])


def _accepted(own: engine.Engine, name: str, fields: dict[str, Any]) -> list[str]:
    # A model may keep further streams, and this one is never run.
    with _refusals(name), mock.patch.multiple("torch.cuda", Stream=mock.Mock, Event=mock.Mock):
        model = own.build_model(_configured(own, name, fields))
    if any(map(dummy_weights.is_quantised, dummy_weights.routers(model).values())):
        raise ValueError(f"{name}: the engine quantises its routers, which no checkpoint does")
    return [name]


def _watched(own: engine.Engine) -> list[str]:
    own.watch_loading(lambda model: None, lambda limits: None)
    return ["the hook in its loader"]


def _agreed(own: engine.Engine, name: str, fields: Any, *, is_refused: bool) -> list[str]:
    """Check that the engine's loader refuses a checkpoint just if `advise` does."""
    try:
        if not own.is_quantised(_configured(own, name, fields)):
            raise ValueError("it is not quantised")
    except (ValueError, AssertionError, NotImplementedError, DeprecationWarning) as error:
        if not is_refused:
            raise ValueError(f"{name}: `advise` takes it, but the engine says {error}") from error
        print(f"{name}: {error}")
        return [f"{name} (refused)"]
    if is_refused:
        raise ValueError(f"{name}: `advise` refuses it, but the engine loads it")
    return [name]


@contextlib.contextmanager
def _refusals(name: str) -> Iterator[None]:
    """Raise argparse's refusal as a ValueError.

    argparse itself prints its reason, and ends the process.
    """
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            yield
        except SystemExit:
            raise ValueError(f"{name}: {said.getvalue().strip().splitlines()[-1]}") from None
