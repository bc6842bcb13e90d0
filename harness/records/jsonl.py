"""Strict JSON, one record a line."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any


def plain(value: Any) -> Any:
    """Turn records into dicts and lists, with null for NaN and infinity."""
    if dataclasses.is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def encode(record: Any) -> str:
    return json.dumps(plain(record), allow_nan=False, separators=(",", ":"))


def append(path: Path, record: Any, *, durable: bool = True) -> None:
    """Add one line. If `durable`, return only when it is on disk."""
    with path.open("a", encoding="utf-8") as file:
        file.write(encode(record) + "\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())
