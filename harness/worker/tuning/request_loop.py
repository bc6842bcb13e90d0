"""Answer the host's requests, for as long as it keeps this process."""

import gc
import json
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters.engine import load_engine
from narrowbench.harness.measuring.bench import open_bench
from narrowbench.harness.records import jsonl
from narrowbench.harness.records.job import EVENTS_FILE, STANDBY_FILE
from narrowbench.harness.records.tile_jobs import (
    REQUESTS_FILE,
    Busy,
    Request,
    TileAnswer,
    TuningJob,
    read_request,
)
from narrowbench.harness.worker.standby import await_turn
from narrowbench.harness.worker.tuning.session import Session, failure

_POLL_S = 0.01


def serve(**fields: Any) -> None:
    terms = TuningJob(**fields)
    engine = load_engine(terms.vendor).tiles
    assert engine is not None
    # The default is the engine as it is shipped, and not the files of an earlier tuning.
    os.environ.pop(engine.variable, None)
    adapters.load(terms.adapter)
    adapters.preload(terms.adapter)
    gc.freeze()
    if Path(STANDBY_FILE).exists():
        # A CUDA context would hold memory while another process is timed.
        if terms.device == "cuda" and _has_context():
            os._exit(0)
        await_turn(Path())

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
    Path(REQUESTS_FILE).touch()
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
