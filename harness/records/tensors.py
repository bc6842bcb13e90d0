"""Where a worker finds the user's own tensors. The host copies them beside the staged harness."""

import hashlib
from pathlib import Path
from typing import Literal

from narrowbench.harness.records.cases import Case

_FOLDER = "tensors"
# The tensor that a case names, or the activations that go with it.
Part = Literal["named", "activations"]
INDEX = ".json"
# How a quantised matrix holds its codes: one to an element, E2M1 two to a byte, or INT4 eight to a
# word in the order of compressed-tensors, GPTQ or AWQ.
Packing = Literal["plain", "e2m1", "int4", "gptq", "awq"]


def staged_stem(stage: Path, case: Case, part: Part) -> Path:
    """Give the path of a staged tensor, without the suffix that names its torch dtype."""
    key = f"{case['inputs']}\0{case['tensor']}\0{part}".encode(errors="surrogatepass")
    return stage / _FOLDER / hashlib.sha256(key).hexdigest()


def staged_piece(stem: Path, role: str) -> Path:
    """Give the path of one of a quantised matrix's tensors.

    They are listed in a file with the suffix `INDEX`.
    """
    return stem.with_name(f"{stem.stem}-{role}")
