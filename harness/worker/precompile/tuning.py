"""What helpers autotune on a busy GPU must not stand. The worker chooses again, on a quiet one."""

import contextlib
import fcntl
import os
from pathlib import Path

# Where Inductor and Triton keep the winners of their tuning.
_TUNING_FILES = ("*.best_config", "*.autotune.json")
_MARK = "busy-since"


class BusyTuning:
    """A mark in the cache dates the helpers' start. It is locked while their worker lives.

    It outlives a worker that is killed, so that the next one cleans up. Workers on other GPUs
    share the cache, and have their own marks.
    """

    def __init__(self, cache: Path, *, busy: bool) -> None:
        self._cache = cache
        self._own = (cache / f"{_MARK}-{os.urandom(6).hex()}").open("w") if busy else None
        if self._own:
            fcntl.flock(self._own, fcntl.LOCK_EX)

    def forget(self) -> None:
        """Delete what the helpers autotuned. Call this once the helpers have ended."""
        if self._own:
            self._own.close()
        for mark in self._cache.glob(f"{_MARK}*"):
            # Either error means that another worker is seeing to this mark.
            with contextlib.suppress(FileNotFoundError, BlockingIOError), mark.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._delete_tuning(mark.stat().st_mtime)
                mark.unlink()

    def _delete_tuning(self, since: float) -> None:
        # This walk, unlike a glob, passes over folders that vanish under it.
        for folder, _, names in os.walk(self._cache):
            for file in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    if any(map(file.match, _TUNING_FILES)) and file.stat().st_mtime >= since:
                        file.unlink()
