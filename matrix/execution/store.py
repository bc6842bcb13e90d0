"""Write a results folder, so that whatever stops a run leaves one that can be resumed."""

import fcntl
import itertools
import os
import tempfile
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.results import Measurement, Process, Run
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.execution import resuming
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.reports.output.formats import CONDITIONS, MODELS, PAGES, VERSIONS, ReportFormat
from narrowbench.reports.output.overwrite import require_replaceable
from narrowbench.reports.results.files import RUN_FILE, any_form, matching, run_file
from narrowbench.reports.results.run_sets import SET_FILE
from narrowbench.reports.results.writing import require_plain, write_files

USER_FOLDER = "user"
_DEFAULT_PARENT = Path("results")


def choose_folder(out: Path | None, *, resume: bool) -> Path:
    folder = out or (_latest_folder() if resume else _new_folder())
    if not (resume and run_file(folder).exists()):
        _require_unused(folder)
    return folder


def resumed_folder(out: Path | None, *, resume: bool) -> Path | None:
    """Give the folder, if it holds a run to go on with."""
    folder = choose_folder(out, resume=True) if resume else None
    return folder if folder and run_file(folder).exists() else None


def _new_folder() -> Path:
    stem = f"{datetime.now():%Y-%m-%d-%H%M%S}"
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(_DEFAULT_PARENT / name for name in names if not (_DEFAULT_PARENT / name).exists())


def _latest_folder() -> Path:
    runs = matching(_DEFAULT_PARENT, f"*/{RUN_FILE}")
    if not runs:
        raise UsageError(f"--resume finds no run in {_DEFAULT_PARENT}/; name its folder with --out")
    return max(runs, key=lambda file: file.stat().st_mtime_ns).parent


def _require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file, not a folder")
    own_files = f"{USER_FOLDER}/*.py", f"{USER_FOLDER}/*/*", f"{USER_FOLDER}/matrix.toml"
    for pattern in (RUN_FILE, SET_FILE, "*.jsonl", "report.*", "locks/*.txt", *own_files):
        if found := next(iter(matching(folder, pattern)), None):
            hint = ", or add --resume" if pattern == RUN_FILE else ""
            raise UsageError(
                f"--out {folder} already holds {found.name}; choose a new folder{hint}"
            )


class Store:
    """Workers on several GPUs share one. Each job of a Slurm array has its own, and own files."""

    def __init__(
        self, folder: Path, run: Run, times: dict[Hashable, float | None], suffix: str
    ) -> None:
        self.run = run
        self.times = times  # Of the finished cells, by key.
        self.folder, self._suffix, self._turn = folder, suffix, threading.Lock()

    def add(self, record: Process | Measurement) -> None:
        path = self.folder / f"{record.env}{self._suffix}.jsonl"
        with self._turn:
            size = path.stat().st_size if path.exists() else 0
            try:
                jsonl.append(path, record)
            except OSError:
                # Another GPU's row may yet fit, and must not be joined to half a line.
                if path.exists():
                    os.truncate(path, size)
                raise
            if isinstance(record, Measurement):
                self.times[record.key] = resuming.time_of(record)

    def add_log(self, env: str, text: str) -> None:
        path = self.folder / "logs" / f"{env}{self._suffix}.log"
        if text:
            with self._turn, path.open("a", encoding="utf-8") as file:
                file.write(scrub(text))


@contextmanager
def open_store(
    folder: Path, spec: RunSpec, run: Run, *, resume: bool, job: int | None = None
) -> Iterator[Store]:
    """Open a results folder for writing.

    If the folder already has a run, the store goes on with that one.
    """
    _require_writable(folder, spec, is_first=not run_file(folder).exists() and job is None)
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        is_new = _start(folder, run)
    except OSError as error:
        raise UsageError(f"cannot start a results folder in {folder}: {error}") from error
    if not (is_new or resume):
        raise UsageError(f"another command has just started in {folder}; choose a new folder")
    if not is_new and job is None:
        extend(folder, run)
    suffix = "" if job is None else f".job{job + 1}"
    with writing_to(folder, shared=job is not None):
        times: dict[Hashable, float | None] = {}
        if not is_new:
            run, times = resuming.reopen(folder, run, f"*{suffix}.jsonl")
        files = {f"locks/{env}.txt": lock.text.encode() for env, lock in spec.locks.items()}
        files |= {f"{USER_FOLDER}/{name}": data for name, data in spec.user_files.items()}
        write_files(folder, {k: v for k, v in files.items() if not any_form(folder / k).exists()})
        yield Store(folder, run, times, suffix)


def _require_writable(folder: Path, spec: RunSpec, *, is_first: bool) -> None:
    """Refuse now, and not after the measuring, what would be written through or over."""
    logs = [f"logs/{env.name}.log" for env in spec.envs]
    appended = (*folder.glob("*.jsonl"), *folder.glob("logs/*.log"))
    for name in (*logs, *(file.relative_to(folder).as_posix() for file in appended)):
        require_plain(folder, name)
    if taken := [name for name in logs if is_first and (folder / name).exists()]:
        raise UsageError(f"--out {folder} already holds {taken[0]}; choose a new folder")
    pages = {cell.suite for cell in spec.plan} | {MODELS, VERSIONS, CONDITIONS}
    reports = [own.file for own in ReportFormat if own is not ReportFormat.BEST]
    reports += ["advice.md", "advice.json", "advice.svg"] * bool(spec.question)
    require_replaceable(folder, [*reports, *(f"{PAGES}/{name}.md" for name in pages)])


def extend(folder: Path, run: Run) -> None:
    """Store what `run` adds. That replaces the locked file, so it has its own lock."""
    if run.plan[-1].round > 1 or (run.question and run.question.tiles):
        with writing_to(folder):
            resuming.extend(folder, run)


@contextmanager
def writing_to(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Lock a results folder, or refuse. Two commands in one folder would measure a cell twice."""
    with run_file(folder).open("r+b") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another command is still writing to {folder}") from None
        yield


def _start(folder: Path, run: Run) -> bool:
    """Write the plan, whole or not at all, unless there is one. Of two commands, one gets True."""
    target = run_file(folder)
    if target.exists():
        return False
    with tempfile.TemporaryDirectory(prefix=".start-", dir=folder) as scratch:
        jsonl.append(draft := Path(scratch, "plan"), run)
        try:
            target.hardlink_to(draft)
        except OSError:
            if target.exists():
                return False
            draft.replace(target)  # This file system has no links.
    return True
