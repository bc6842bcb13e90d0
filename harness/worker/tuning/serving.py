"""Answer the host's requests, for as long as it keeps this process."""

import contextlib
import gc
import importlib
import json
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters.tiles import TiledEngine
from narrowbench.harness.measuring.bench import open_bench
from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE, resolve
from narrowbench.harness.records.tile_jobs import (
    REQUESTS_FILE,
    Busy,
    Imported,
    Request,
    TileAnswer,
    TuningJob,
    read_request,
)
from narrowbench.harness.worker.tuning.session import Session, failure

_POLL_S = 0.01


def serve(**fields: Any) -> None:
    terms = TuningJob(**fields)
    engine: TiledEngine = resolve(terms.engine)
    # The default is the engine as it is shipped, and not the files of an earlier tuning.
    os.environ.pop(engine.variable, None)
    for name in engine.slow_imports:
        with contextlib.suppress(Exception):  # The adapter meets the same fault, and reports it.
            importlib.import_module(name)
    gc.freeze()
    _say(Imported(holds_gpu=terms.device == "cuda" and _has_context()))

    session = None
    for request in _requests():
        try:
            session = session or Session(engine, open_bench(terms.device), terms, _still_busy)
            answer = session.answer(request)
        except Exception as error:
            traceback.print_exc()
            answer = failure(error)
        _say(answer if session is None else session.with_health(answer))


def _has_context() -> bool:
    return torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0)  # type: ignore[attr-defined]


def _requests() -> Iterator[Request]:
    with Path(REQUESTS_FILE).open("rb") as file:
        line = b""
        while True:
            line += file.readline()
            if line.endswith(b"\n"):
                yield read_request(json.loads(line))
                line = b""
            else:
                time.sleep(_POLL_S)


def _still_busy() -> None:
    _say(Busy())


def _say(answer: TileAnswer) -> None:
    jsonl.append(Path(EVENTS_FILE), answer, durable=False)
