"""Write a results folder."""

import itertools
from datetime import datetime
from pathlib import Path

from harness.records import jsonl
from harness.records.results import Measurement, Process, Run
from matrix.errors import UsageError
from matrix.locks import Lock
from matrix.privacy import scrub

RUN_FILE = "run.jsonl"


def default_folder() -> Path:
    stem = f"results/{datetime.now():%Y-%m-%d-%H%M%S}"
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file, not a folder")
    for pattern in ("*.jsonl", "report.*", "locks/*.txt"):
        if found := next(folder.glob(pattern), None):
            raise UsageError(f"--out {folder} already holds {found.name}; choose a new folder")


class Store:
    def __init__(self, folder: Path, run: Run, locks: dict[str, Lock]) -> None:
        self.folder = folder
        try:
            for part in ("locks", "logs"):
                (folder / part).mkdir(parents=True, exist_ok=True)
            # Of two commands that chose the same folder, only one gets past this.
            (folder / RUN_FILE).touch(exist_ok=False)
        except OSError as error:
            raise UsageError(f"cannot start a results folder in {folder}: {error}") from error
        jsonl.append(folder / RUN_FILE, run)
        for env, lock in locks.items():
            (folder / "locks" / f"{env}.txt").write_text(lock.text, encoding="utf-8")

    def add(self, record: Process | Measurement) -> None:
        jsonl.append(self.folder / f"{record.env}.jsonl", record)

    def add_log(self, env: str, text: str) -> None:
        if text:
            with (self.folder / "logs" / f"{env}.log").open("a", encoding="utf-8") as file:
                file.write(scrub(text))
