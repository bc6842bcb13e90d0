"""Import a vendor's libraries beside other workers, and then wait for a turn on the device."""

import contextlib
import fcntl
import json
import os
from pathlib import Path

from narrowbench.harness.records.job import STANDBY_FILE, WAITING_FILE, Standby
from narrowbench.harness.worker import toolchain


def stand_by(folder: Path) -> None:
    standby = Standby(**json.loads((folder / STANDBY_FILE).read_bytes()))
    toolchain.configure(Path(standby.jit_cache))
    # The host then starts another worker in its turn, which meets any fault and reports it.
    if not _import_without_the_gpu(standby):
        os._exit(0)
    await_turn(folder)


def await_turn(folder: Path) -> None:
    (folder / WAITING_FILE).touch()
    with (folder / STANDBY_FILE).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def _import_without_the_gpu(standby: Standby) -> bool:
    """Import the adapters' libraries, and tell whether that left the GPU alone.

    A CUDA context would hold memory, and count as a neighbour, while others are timed.
    """
    with contextlib.suppress(Exception):
        import torch

        from narrowbench.harness import adapters
        from narrowbench.harness.measuring import measure  # noqa: F401

        major, _, minor = (standby.capability or "").partition(".")
        capability = (int(major), int(minor)) if major else None
        for address in standby.addresses:
            if not adapters.load(address).needs.hardware_refusal(capability):
                adapters.preload(address)
        return not (capability and torch._C._cuda_hasPrimaryContext(0))  # type: ignore[attr-defined]
    return False
