"""Where a worker finds the user's own tensors. The host copies them beside the staged harness."""

import hashlib
from pathlib import Path
from typing import Literal

from narrowbench.harness.records.cases import Case

_FOLDER = "tensors"
# The tensor that a case names, or the activations that go with it.
Part = Literal["named", "activations"]


def staged_stem(stage: Path, case: Case, part: Part) -> Path:
    """The file has this name, and its torch dtype as a suffix."""
    key = f"{case['inputs']}\0{case['tensor']}\0{part}".encode(errors="surrogatepass")
    return stage / _FOLDER / hashlib.sha256(key).hexdigest()
