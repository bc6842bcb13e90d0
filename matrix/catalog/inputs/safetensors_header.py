"""Where each tensor lies in a safetensors file.

The safetensors library gives no offsets, and cannot load BF16 without torch.
"""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from narrowbench.matrix.base.errors import UsageError

# Each one's name in torch, and its bytes. E8M0 is read as its bits.
_DTYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("uint8", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I32": ("int32", 4),
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class _Entry(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class Piece:
    dtype: str  # In torch's words, if a worker can read it.
    shape: tuple[int, ...]
    offset: int
    size: int


def read_header(file: Path) -> dict[str, Piece]:
    start, entries = _entries(file)
    available, pieces = file.stat().st_size - start, {}
    for name, entry in entries.items():
        (dtype, width), (first, end) = (
            _DTYPES.get(entry.dtype, (entry.dtype, 0)),
            entry.data_offsets,
        )
        if width and (end - first != math.prod(entry.shape) * width or end > available):
            raise UsageError(f"{file} is cut off or damaged: the data of {name} is not all there")
        pieces[name] = Piece(dtype, tuple(entry.shape), start + first, end - first)
    return pieces


def read_integers(file: Path, piece: Piece) -> list[int]:
    """Read the first few integers of a tensor that states a shape."""
    width = 4 if piece.dtype == "int32" else 8
    with file.open("rb") as stream:
        stream.seek(piece.offset)
        data = stream.read(max(0, min(piece.size, 4 * width)))
    return [int.from_bytes(data[i : i + width], "little") for i in range(0, len(data), width)]


def _entries(file: Path) -> tuple[int, dict[str, _Entry]]:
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
