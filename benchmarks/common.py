"""Run the real command, and store a benchmark's figures."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest import mock

from narrowbench.matrix.base import source
from narrowbench.matrix.base.paths import ROOT
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.downloads.files import download_root


def timed(command: list[Any], *, may_fail: bool = False, **variables: Any) -> float:
    """Give the seconds that a command took."""
    start = time.perf_counter()
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(list(map(str, command)), env=environment, stdout=sys.stderr, check=not may_fail)
    return time.perf_counter() - start


def narrowbench(*arguments: Any, **variables: Any) -> float:
    return timed([sys.executable, ROOT / "narrowbench", *arguments], **variables)


@contextmanager
def own_caches(folder: Path) -> Iterator[None]:
    """Keep what is compiled in this folder, so that a new one is cold. Downloads stay shared."""
    folder.mkdir(parents=True, exist_ok=True)
    link = folder / download_root().name
    if download_root().exists() and not link.exists():
        link.symlink_to(download_root())
    with mock.patch.dict(os.environ, NARROWBENCH_CACHE=str(folder.absolute())):
        yield


@contextmanager
def stage_with(module: Path) -> Iterator[Path]:
    """Give a copy of the harness in which a task can name this module's functions."""
    with workspace() as stage:
        source.stage_harness(stage)
        shutil.copy(module, stage / "narrowbench")
        yield stage


def publish(folder: Path, name: str, figures: dict[str, Any]) -> None:
    stamp = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "commit": source.commit()}
    text = json.dumps(stamp | figures, indent=1) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(text, encoding="utf-8")
    print(text)
