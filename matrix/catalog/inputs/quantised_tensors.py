"""Find the scales that go with a quantised matrix, by the names that each tool gives them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from narrowbench.harness.records.tensors import Packing
from narrowbench.matrix.catalog.inputs.safetensors_header import Piece, read_integers

FLOATS = ("bfloat16", "float16", "float32")
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
# After the name of the codes, or with a dot, after that of their layer.
_ENDINGS = {
    "scales": ("_scale_inv", "_scale", "_scales", ".scale_weight", ".scale", ".scales"),
    "factor": ("_scale_2",),
    "divisor": ("_global_scale",),
    "zeros": ("_zero_point", ".qzeros"),
    "groups": ("_g_idx", ".g_idx"),
}
# These are no weights even where their weight is in another file.
_COMPANION = re.compile(r"(weight|input)_(scale(_inv|_2)?|global_scale|zero_point)$|qzeros$")
_PER_WORD = 8


class UnreadableError(Exception):
    """A tensor cannot be read. The message completes "it ..."."""


@dataclass(frozen=True)
class Quantised:
    packing: Packing
    shape: tuple[int, int]
    block: tuple[int, int]  # What one scale covers.
    pieces: dict[str, Piece]  # By role.


def companions(pieces: Mapping[str, Piece]) -> set[str]:
    """Name the tensors that only describe another."""
    coded = (name for name, piece in pieces.items() if piece.dtype not in FLOATS)
    named = {other for name in coded for other in _roles(name, pieces).values()}
    return named | set(filter(_COMPANION.search, pieces))


def quantised(name: str, pieces: Mapping[str, Piece], file: Path) -> Quantised:
    own = {role: pieces[other] for role, other in _roles(name, pieces).items()}
    own["codes"] = pieces[name]
    if "scales" not in own:
        raise UnreadableError(f"is {own['codes'].dtype}, with no scales in this file")
    packing, shape = _layout(name, own)
    if packing == "int4" and (stated := pieces.get(name.removesuffix("packed") + "shape")):
        shape = _stated_shape(read_integers(file, stated), shape)
    grid = own["scales"].shape[:: -1 if packing in ("gptq", "awq") else 1]
    down, across = grid if len(grid) == 2 else (math.prod(grid), 1)
    if len(grid) != 2 and down not in (1, shape[0]):
        raise UnreadableError("has scales that do not fit it")
    found = Quantised(packing, shape, (_side(shape[0], down), _side(shape[1], across)), own)
    _require_fitting(found, down, across)
    return found


def _roles(name: str, pieces: Mapping[str, Piece]) -> dict[str, str]:
    stem, layer = name.removesuffix("_packed"), name.rpartition(".")[0]
    found = {}
    for role, endings in _ENDINGS.items():
        names = [stem + ending for ending in endings]
        if stem.endswith("weight"):
            names += [(layer + ending).lstrip(".") for ending in endings if ending[0] == "."]
        if other := next((other for other in names if other in pieces), None):
            found[role] = other
    return found


def _layout(name: str, own: dict[str, Piece]) -> tuple[Packing, tuple[int, int]]:
    codes, scales = own["codes"], own["scales"]
    rows, columns = codes.shape
    if name.endswith("qweight") and codes.dtype == "int32" and "zeros" in own:
        if scales.shape[-1:] == (columns,):
            return "gptq", (columns, rows * _PER_WORD)
        return "awq", (columns * _PER_WORD, rows)
    if name.endswith("_packed") and codes.dtype == "int32":
        return "int4", (rows, columns * _PER_WORD)
    if codes.dtype in ("uint8", "int8") and scales.dtype in ("uint8", "float8_e4m3fn"):
        return "e2m1", (rows, 2 * columns)
    if codes.dtype in (*_FP8, "int8"):
        return "plain", (rows, columns)
    raise UnreadableError("is packed in an unknown way")


def _stated_shape(sides: list[int], padded: tuple[int, int]) -> tuple[int, int]:
    """Give the shape that a checkpoint states for packed codes, if they are of four bits.

    Codes of other widths are packed under the same names.
    """
    if len(sides) != 2 or sides[0] != padded[0] or not 0 <= padded[1] - sides[1] < _PER_WORD:
        raise UnreadableError("has packed codes that are not of four bits")
    return sides[0], sides[1]


def _side(size: int, blocks: int) -> int:
    """Work out a block's side from the number of blocks.

    Where the last block is partial, a block's side is a power of two.
    """
    if not 0 < blocks <= size:
        raise UnreadableError("has scales that do not fit it")
    power = 1 << (math.ceil(size / blocks) - 1).bit_length()
    if math.ceil(size / power) == blocks:
        return power
    if size % blocks:
        raise UnreadableError("has scales that do not fit it")
    return size // blocks


def _require_fitting(found: Quantised, down: int, across: int) -> None:
    packed = found.packing in ("int4", "gptq", "awq")
    zeros = math.ceil(down / _PER_WORD) * across if packed else down * across
    counts = {"factor": 1, "divisor": 1, "zeros": zeros, "groups": found.shape[1]}
    for role, piece in found.pieces.items():
        if piece.dtype.isupper() or counts.get(role) not in (None, math.prod(piece.shape)):
            raise UnreadableError("is packed in an unknown way")
