"""The user's own matrices, from safetensors files. Only those that a run needs are copied."""

import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.tensors import INDEX, Part, staged_piece, staged_stem
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs.quantised_tensors import (
    FLOATS,
    Quantised,
    UnreadableError,
    companions,
    quantised,
)
from narrowbench.matrix.catalog.inputs.safetensors_header import Piece, read_header

SUFFIX = ".safetensors"
_FILE_AND_GLOB = re.compile(rf"(.*{re.escape(SUFFIX)})(?::(.*))?", re.IGNORECASE | re.DOTALL)
_WEIGHTS = ("weight", "weight_packed", "qweight")
_COPY_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    rows: int
    columns: int
    stored: Piece | Quantised
    # For a weight, the activations that the file holds for it.
    activations: "StoredTensor | None" = None

    @property
    def fields(self) -> Case:
        """Give the case's fields for this tensor. Results name the file, and never its folder."""
        return {"inputs": self.file.name, "tensor": self.name}

    @property
    def is_activations(self) -> bool:
        return self.name.rpartition(".")[2] == "input"


def split_inputs(text: str) -> list[str]:
    """Split `--inputs` at each comma, but for those in the path of a file that exists."""
    parts, found = text.split(","), []
    while parts:
        ends = (end for end in range(len(parts), 1, -1) if _has_comma_in_path(parts[:end]))
        end = next(ends, 1)
        # A mistyped path is kept whole too, so that its error names all of it.
        while "/" in parts[0] and SUFFIX not in ",".join(parts[:end]).lower() and end < len(parts):
            end += 1
        found.append(",".join(parts[:end]).strip())
        del parts[:end]
    return found


def _has_comma_in_path(parts: list[str]) -> bool:
    found = _FILE_AND_GLOB.fullmatch(",".join(parts).strip())
    if found is None or "," in (found[2] or ""):
        return False
    return os.path.exists(os.path.expanduser(found[1]))  # noqa: PTH110, PTH111


def select(text: str) -> list[StoredTensor]:
    """Read FILE, or FILE:GLOB. Says which of the tensors that match cannot be measured."""
    parts = _FILE_AND_GLOB.fullmatch(text)
    if parts is None:
        raise UsageError(f"{text!r} is not FILE{SUFFIX} or FILE{SUFFIX}:GLOB")
    file, glob = Path(parts[1]).expanduser(), parts[2] or "*"

    def is_chosen(name: str) -> bool:
        return name == glob or fnmatchcase(name, glob)

    matrices, unreadable = _matrices(file)
    for cause, names in unreadable.items():
        if skipped := list(filter(is_chosen, names)):
            each = "each" if len(skipped) > 1 else "it"
            terminal.warn(f"{file}: skipped {terminal.some(skipped)}, since {each} {cause}")
    if not matrices:
        raise UsageError(
            f"{file} holds no BF16, F16 or F32 matrix, nor a quantised one with scales"
        )
    chosen = [tensor for name, tensor in matrices.items() if is_chosen(name)]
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
                _stage(source, staged_stem(stage, case, name))


def _with_activations(weight: StoredTensor, matrices: dict[str, StoredTensor]) -> StoredTensor:
    """Attach a weight's activations, if the file has them. Those of "X.weight" are "X.input"."""
    layer, dot, last = weight.name.rpartition(".")
    found = matrices.get(f"{layer}{dot}input") if last in _WEIGHTS else None
    if found and found.columns != weight.columns:
        raise UsageError(
            f"{weight.file}: {found.name} has {found.columns} columns, "
            f"but {weight.name} has {weight.columns}"
        )
    return replace(weight, activations=found)


def _matrices(file: Path) -> tuple[dict[str, StoredTensor], dict[str, list[str]]]:
    """Give the matrices that can be read, and the names of the others by the cause.

    Vectors are in neither.
    """
    pieces = read_header(file)
    matrices, unreadable, described = {}, defaultdict(list), companions(pieces)
    for name, piece in pieces.items():
        if name in described or len(piece.shape) < 2 or 0 in piece.shape:
            continue
        if len(piece.shape) > 2:
            unreadable["has more than two dimensions"].append(name)
            continue
        try:
            stored = piece if piece.dtype in FLOATS else quantised(name, pieces, file)
        except UnreadableError as error:
            unreadable[str(error)].append(name)
        else:
            matrices[name] = StoredTensor(file, name, stored.shape[0], stored.shape[1], stored)
    return matrices, unreadable


def _stage(tensor: StoredTensor, stem: Path) -> None:
    stem.parent.mkdir(exist_ok=True)
    stored = tensor.stored
    if isinstance(stored, Piece):
        _copy(tensor.file, stored, stem.with_suffix(f".{stored.dtype}"))
        return
    for role, piece in stored.pieces.items():
        _copy(tensor.file, piece, staged_piece(stem, role))
    pieces = {role: (piece.dtype, piece.shape) for role, piece in stored.pieces.items()}
    index = {"packing": stored.packing, "block": stored.block, "pieces": pieces}
    stem.with_suffix(INDEX).write_text(json.dumps(index))


def _copy(file: Path, piece: Piece, target: Path) -> None:
    if target.exists():
        return
    with file.open("rb") as source, target.open("wb") as copy:
        source.seek(piece.offset)
        for done in range(0, piece.size, _COPY_BYTES):
            copy.write(source.read(min(_COPY_BYTES, piece.size - done)))
