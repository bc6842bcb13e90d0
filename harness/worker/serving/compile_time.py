"""Count the time that a server's process spends on compiling kernels.

It is read with no signal, which could interrupt a library as it waits for its compiler.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

_LOG = "compile-us"  # A file in the server's working folder, with a line for each kernel.
_CHILDREN_TICKS = slice(13, 15)  # Of /proc/PID/stat, after the name.


def record_compilers(folder: Path) -> None:
    """Record the time of each kernel that this process compiles from now on.

    Call it once the server is warm, and so has imported the compilers that it uses.
    """
    record = partial(print, file=(folder / _LOG).open("a", buffering=1))
    _record_triton(record)
    if cute := sys.modules.get("cutlass.base_dsl.compiler"):
        _record_cute(cute.CompileCallable, record)


def _record_triton(record: Callable[[int], None]) -> None:
    """Record what Triton compiles, or reads from its cache."""
    from triton import knobs

    earlier = knobs.compilation.listener

    def listen(**event: Any) -> None:
        record(event["times"].total)
        if earlier:
            earlier(**event)

    knobs.compilation.listener = listen


def _record_cute(compiler: Any, record: Callable[[int], None]) -> None:
    """Record each call of `cute.compile`, by which FlashAttention 4 and FlashInfer compile."""
    untimed = compiler.__call__

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        compiled = untimed(*args, **kwargs)
        record((time.perf_counter_ns() - start) // 1000)
        return compiled

    compiler.__call__ = timed


def compile_s(folder: Path, pid: int) -> float:
    """Give the recorded time so far, and that of the process's ended children, such as nvcc."""
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children_s = sum(map(int, stat[_CHILDREN_TICKS])) / os.sysconf("SC_CLK_TCK")
    return children_s + sum(map(int, (folder / _LOG).read_text().split())) / 1e6
