"""Run the real command, and store a benchmark's figures."""

import json
import os
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from narrowbench.matrix.base import source
from narrowbench.matrix.base.paths import ROOT


def timed(command: list[Any], *, may_fail: bool = False, **variables: Any) -> float:
    """Give the seconds that a command took."""
    start = time.perf_counter()
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(list(map(str, command)), env=environment, stdout=sys.stderr, check=not may_fail)
    return time.perf_counter() - start


def narrowbench(*arguments: Any, **variables: Any) -> float:
    return timed([sys.executable, ROOT / "narrowbench", *arguments], **variables)


def publish(folder: Path, name: str, figures: dict[str, Any]) -> None:
    stamp = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "commit": source.commit()}
    text = json.dumps(stamp | figures, indent=1) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(text, encoding="utf-8")
    print(text)
