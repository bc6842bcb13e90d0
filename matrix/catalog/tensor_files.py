"""The user's own matrices, from safetensors files.

The header is read here, since the safetensors library gives no offsets and cannot load BF16
without torch. Only the tensors that a run needs are copied to its workers.
"""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.tensors import Part, staged_stem
from narrowbench.matrix.base.errors import UsageError

SUFFIX = ".safetensors"
_DTYPES = {"BF16": ("bfloat16", 2), "F16": ("float16", 2), "F32": ("float32", 4)}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_COPY_BYTES = 1 << 24


class _Entry(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str
    rows: int
    columns: int
    offset: int
    size: int
    # For a weight, the activations that the file holds for it.
    activations: "StoredTensor | None" = None

    @property
    def fields(self) -> Case:
        """Results name the file, and never its folder."""
        return {"inputs": self.file.name, "tensor": self.name}

    @property
    def is_activations(self) -> bool:
        return self.name.rpartition(".")[2] == "input"


def select(text: str) -> list[StoredTensor]:
    """Read FILE, or FILE:GLOB."""
    parts = re.fullmatch(rf"(.*{re.escape(SUFFIX)})(?::(.*))?", text, re.IGNORECASE | re.DOTALL)
    if parts is None:
        raise UsageError(f"{text!r} is not FILE{SUFFIX} or FILE{SUFFIX}:GLOB")
    file, glob = Path(parts[1]).expanduser(), parts[2] or "*"
    matrices = {tensor.name: tensor for tensor in _matrices(file)}
    if not matrices:
        raise UsageError(f"{file} holds no BF16, F16 or F32 matrix")
    chosen = [t for name, t in matrices.items() if name == glob or fnmatchcase(name, glob)]
    if not chosen:
        raise UsageError(f"{file} has no matrix named {glob!r}; its first is {min(matrices)!r}")
    return [_with_activations(tensor, matrices) for tensor in chosen]


def require_distinct(tensors: list[StoredTensor]) -> None:
    files: dict[str, Path] = {}
    for file in (tensor.file for tensor in tensors):
        if not files.setdefault(file.name, file).samefile(file):
            raise UsageError(f"{file} and {files[file.name]} have the same name; rename one")


def stage_tensors(tensors: list[StoredTensor], cases: list[Case], stage: Path) -> None:
    by_fields = {tuple(tensor.fields.values()): tensor for tensor in tensors}
    for case in (case for case in cases if "tensor" in case):
        tensor = by_fields[case["inputs"], case["tensor"]]
        parts: dict[Part, StoredTensor | None] = {
            "named": tensor,
            "activations": tensor.activations,
        }
        for name, source in parts.items():
            if source:
                _copy(source, staged_stem(stage, case, name).with_suffix(f".{source.dtype}"))


def _with_activations(weight: StoredTensor, matrices: dict[str, StoredTensor]) -> StoredTensor:
    """Those of "X.weight" are "X.input"."""
    layer, dot, last = weight.name.rpartition(".")
    found = matrices.get(f"{layer}{dot}input") if last == "weight" else None
    if found and found.columns != weight.columns:
        raise UsageError(
            f"{weight.file}: {found.name} has {found.columns} columns, "
            f"but {weight.name} has {weight.columns}"
        )
    return replace(weight, activations=found)


def _matrices(file: Path) -> Iterator[StoredTensor]:
    start, entries = _header(file)
    available = file.stat().st_size - start
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES or len(entry.shape) != 2 or 0 in entry.shape:
            continue
        (dtype, width), (rows, columns) = _DTYPES[entry.dtype], entry.shape
        first, end = entry.data_offsets
        if end - first != rows * columns * width or end > available:
            raise UsageError(f"{file} is cut off or damaged: the data of {name} is not all there")
        yield StoredTensor(file, name, dtype, rows, columns, start + first, end - first)


def _header(file: Path) -> tuple[int, dict[str, _Entry]]:
    try:
        with file.open("rb") as stream:
            lead = stream.read(8)
            if lead == b"version ":
                raise UsageError(f"{file} is a Git LFS pointer; run `git lfs pull`")
            (length,) = struct.unpack("<Q", lead)
            header: dict[str, Any] = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
        return 8 + length, TypeAdapter(dict[str, _Entry]).validate_python(entries)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (struct.error, ValueError, AttributeError, RecursionError, ValidationError) as error:
        raise UsageError(f"{file} is not a safetensors file: its header is unreadable") from error


def _copy(tensor: StoredTensor, target: Path) -> None:
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    with tensor.file.open("rb") as source, target.open("wb") as copy:
        source.seek(tensor.offset)
        for done in range(0, tensor.size, _COPY_BYTES):
            copy.write(source.read(min(_COPY_BYTES, tensor.size - done)))
