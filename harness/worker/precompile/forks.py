"""Compile many variants of one Triton kernel on all cores, into the cache on disk.

The compilers are forks of the worker, so they import nothing and need no GPU. One that crashes or
hangs costs one variant.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from narrowbench.harness.records.text import error_text

Variant = str  # Triton's own account of one specialisation, which `preload` takes.
_HEARTBEAT_S = 0.5


def missing_variants(kernel: Any, run: Callable[[], Any]) -> list[Variant]:
    """Find the variants that `run` needs, and that this process has not loaded.

    The kernel itself is never launched.
    """
    from triton import knobs

    found, launch = [], kernel.run

    def note(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if is_ours := fn.jit_function is kernel:
            found.append(compile["specialization_data"])
        return bool(is_ours)  # True skips the compiler.

    def stop_short(*args: Any, **kwargs: Any) -> Any:
        return launch(*args, **kwargs | {"warmup": True})

    with (
        mock.patch.object(knobs.runtime, "jit_cache_hook", note),
        mock.patch.object(kernel, "run", stop_short),
    ):
        run()
    return found


def compile_variants(
    kernel: Any, variants: list[Variant], jobs: int, timeout_s: float, beat: Callable[[], None]
) -> dict[Variant, str]:
    """Give the reason for each that fails. Every compiler has ended when this returns."""
    from triton.runtime import driver

    # All that compiling asks of the driver. CUDA refuses to answer a fork.
    device, target = driver.active.get_current_device(), driver.active.get_current_target()
    stand_in = SimpleNamespace(get_current_device=lambda: device, get_current_target=lambda: target)

    def compile_one(variant: Variant) -> None:
        driver.set_active(stand_in)
        kernel.preload(variant)

    return in_forks(compile_one, variants, jobs, timeout_s, beat)


def in_forks(
    work: Callable[[str], None],
    items: Iterable[str],
    jobs: int,
    timeout_s: float,
    beat: Callable[[], None],
) -> dict[str, str]:
    """Do `work` on each item in forked processes, and give the reason for each that fails.

    A pool from the standard library would lose all its work when one process died.
    """
    waiting, faults, busy = deque(dict.fromkeys(items)), dict[str, str](), list[_Fork]()
    while waiting or busy:
        while waiting and len(busy) < jobs:
            busy.append(_Fork(work))
            busy[-1].give(waiting.popleft())
        ready = wait([fork.pipe for fork in busy], _HEARTBEAT_S)
        for fork in list(busy):
            if fork.pipe in ready:
                fault = fork.result()
            elif time.monotonic() - fork.since > timeout_s:
                fault = f"the compiler took over {timeout_s:g} s"
            else:
                continue
            if fault:
                faults[fork.item] = fault
            if waiting and not fault:
                fork.give(waiting.popleft())
            else:
                fork.end()
                busy.remove(fork)
        beat()
    return faults


class _Fork:
    def __init__(self, work: Callable[[str], None]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def give(self, item: str) -> None:
        self.item, self.since = item, time.monotonic()
        self.pipe.send(item)

    def result(self) -> str | None:
        try:
            fault: str | None = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return f"the compiler ended with status {self._process.exitcode}"
        return fault

    def end(self) -> None:
        """Kill the fork and its children.

        An assembler that is still running must not disturb the timing that follows.
        """
        pid = self._process.pid
        with contextlib.suppress(OSError):
            if self._process.is_alive():
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    os.kill(int(child), signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(work: Callable[[str], None], pipe: Connection) -> None:
    gc.freeze()  # Collecting one of the worker's objects could call CUDA.
    while True:
        item = pipe.recv()
        try:
            work(item)
        except Exception as error:
            pipe.send(error_text(error))
        else:
            pipe.send(None)
