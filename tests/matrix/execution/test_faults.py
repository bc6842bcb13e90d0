"""Kill the host command and its worker at random moments, and resume."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from narrowbench.matrix.runners.inside import LEASE_LABEL
from tests.support import (
    ON_CPU,
    ON_STUB,
    cells_of,
    narrowbench,
    start_narrowbench,
    stored_lines,
    wait_until,
)
from tests.support.engines import require_engine, slow_run

PLAN = [*slow_run(1, 2, 3, 4), "--rounds=2"]
# As many cells, but each kernel would be a further process that imports torch.
REAL_PLAN = [*slow_run(*range(1, 9), impl="slow/first"), "--rounds=2"]
# And in one round, since a container is slow to start.
CONTAINER_PLAN = [*slow_run(*range(1, 19), impl="slow/first"), "--device=cpu"]
KILLS_IN_A_RUN = 5
pytestmark = pytest.mark.slow


def descendants(cache):
    """A process names the cache, has it mounted, or serves an image from it."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes()
            mounts = (process / "mountinfo").read_bytes().replace(b"\\040", b" ")
            is_fuse = b"squashfuse" in command and cache in (process / "fd/3").readlink().parents
            if is_fuse or (command and bytes(cache / "work") in command + mounts):
                found.append((int(process.name), command))
    return found


class Saboteur:
    def __init__(self, seed, arguments, out, cache, **options):
        self.random, self.out, self.cache = random.Random(seed), out, cache
        self.arguments, self.options = [*arguments, "--out", out], options
        self.start_s = 1 if ON_STUB[-1] in arguments else 3
        self.host, self.kept, self.faults = None, [], Counter()

    def strike(self):
        """Give False if the run ended first."""
        was_running = self.host is not None
        if not was_running:
            resume = ["--resume"] if self.faults else []
            self.host = start_narrowbench(*self.arguments, *resume, **self.options)
        # By the clock alone, nearly every moment would fall in the imports. And a cell whose
        # worker is killed twice is rightly an error.
        if was_running or self.random.random() < 0.6:
            target = len(stored_lines(self.out)) + self.random.randint(1, 5)
            wait_until(
                lambda: len(stored_lines(self.out)) >= target or self.host.poll() is not None
            )
            time.sleep(self.random.uniform(0, 0.25))
        else:
            time.sleep(self.random.uniform(0, self.start_s))
        if self.host.poll() is not None:
            self.host = None
            return False
        self.check_rows()
        self.kill(self.random.choice(["host", "host", "worker", "both"]))
        self.check_rows()
        return True

    def kill(self, victim):
        sent = self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        workers = self.workers()
        victim = victim if workers else "host"
        for pid in [*workers * (victim != "host"), *[self.host.pid] * (victim != "worker")]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, sent)
        self.faults[victim] += 1
        if victim == "worker":
            # The host stores a dead worker's last rows before it starts another. They must not
            # pass for the new one's progress, or the next kill would hit the same cell.
            wait_until(lambda: set(self.workers()) - set(workers) or self.host.poll() is not None)
        else:
            self.host.wait()
            self.host = None
            wait_until(lambda: not descendants(self.cache))

    def workers(self):
        return [pid for pid, line in descendants(self.cache) if b"python" in line.split(b"\0")[0]]

    def check_rows(self):
        lines = stored_lines(self.out)
        assert lines[: len(self.kept)] == self.kept, "a finished cell was lost or changed"
        self.kept = lines

    def finish(self):
        if self.host:
            self.host.wait()
        result = narrowbench(*self.arguments, "--resume", **self.options)
        assert result.returncode == 0, result.stderr
        self.check_rows()
        wait_until(lambda: not descendants(self.cache))


def endure(kills, arguments, folder, cache, **options):
    assert narrowbench(*arguments, "--out", folder / "unbroken", **options).returncode == 0
    expected, faults = cells_of(folder / "unbroken"), Counter()
    assert len(expected) == len(set(expected)) == 20
    while faults.total() < kills:
        out = folder / f"after-{faults.total()}"
        saboteur = Saboteur(faults.total(), arguments, out, cache, **options)
        while saboteur.faults.total() < min(KILLS_IN_A_RUN, kills - faults.total()):
            if not saboteur.strike():
                break
        saboteur.finish()
        assert cells_of(out) == expected
        assert "stopped early" not in (out / "report.md").read_text()
        faults += saboteur.faults
    return faults


def test_fifty_kills_lose_and_double_nothing(tmp_path, private_cache):
    faults = endure(50, ["run", "torch", *PLAN, *ON_STUB], tmp_path, private_cache)
    assert faults.keys() == {"host", "worker", "both"}


def test_ten_kills_lose_and_double_nothing_that_a_real_worker_measured(tmp_path, private_cache):
    endure(10, ["run", "torch", *REAL_PLAN, *ON_CPU], tmp_path, private_cache)


def test_ten_kills_leave_no_docker_container(image_id, containers, tmp_path, private_cache):
    require_engine("docker")
    endure(10, ["run", "torch", *CONTAINER_PLAN, "--runner=docker"], tmp_path, private_cache)
    wait_until(lambda: not containers(), 30)


@pytest.mark.parametrize("kind", ["podman", "apptainer"])
def test_ten_kills_leave_no_container(small, built, tmp_path, kind):
    built(kind)
    arguments = ["run", "small", *CONTAINER_PLAN, "--runner", kind]
    cache = small.variables["NARROWBENCH_CACHE"]
    endure(10, arguments, tmp_path, cache, root=small.root, env=small.environ())
    if kind == "podman":
        wait_until(lambda: not small.shell(kind, "ps", "-aq", f"--filter=label={LEASE_LABEL}"), 30)
