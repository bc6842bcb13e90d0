"""The server's own program, with a hook in the process that holds the GPU.

multiprocessing imports this module again in each process that it spawns. The hook redraws the
dummy weights, records compiling, and answers the worker's questions, which come with a signal.
A server that was started ahead of its turn waits there too, before it touches the GPU.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters.common.dummy_weights import redraw
from narrowbench.harness.adapters.engine import load_engine
from narrowbench.harness.records.job import STANDBY_FILE
from narrowbench.harness.records.jsonl import plain
from narrowbench.harness.records.servers import Limits
from narrowbench.harness.timing.trace import OpenTrace
from narrowbench.harness.worker.serving.compile_time import record_compilers
from narrowbench.harness.worker.serving.process import ANSWER, ASKING, HOLDER, LAUNCH, QUESTION
from narrowbench.harness.worker.standby import await_turn


def _hook(limits: Callable[[], Limits]) -> None:
    def ready() -> Limits:
        record_compilers(Path.cwd())
        return limits()

    trace = OpenTrace()
    answers: dict[str, Callable[[], Any]] = {
        "ready": ready,
        "start trace": trace.start,
        "stop trace": trace.stop,
    }

    def answer(*_: Any) -> None:
        draft = Path(f"{ANSWER}.draft")
        draft.write_text(json.dumps(plain(answers[Path(QUESTION).read_text()]())))
        draft.replace(ANSWER)

    signal.signal(ASKING, answer)
    Path(HOLDER).write_text(str(os.getpid()))


if __name__ == "__main__":
    # From a file, since any user can read a command line, and this one has the server's key.
    sys.argv = json.loads(Path(LAUNCH).read_text())
    load_engine(sys.argv[0]).main()
elif __name__ == "__mp_main__":
    load_engine(json.loads(Path(LAUNCH).read_text())[0]).watch_loading(redraw, _hook)
    if (Path.cwd().parent / STANDBY_FILE).exists():
        await_turn(Path.cwd().parent)
