"""Marks in the JIT cache, for the cells whose kernels it holds."""

import hashlib
from pathlib import Path

from narrowbench.harness.records.cells import Cell


def mark_path(jit_cache: str | Path, harness_digest: str, lift_gates: bool, cell: Cell) -> Path:
    key = f"{harness_digest} {lift_gates} {cell.op} {cell.impl} {cell.parts.label}"
    return Path(jit_cache, "tried", hashlib.sha256(key.encode(errors="replace")).hexdigest())
