"""Where a worker finds the user's own tensors. The host copies them beside the staged harness."""

import hashlib
from pathlib import Path

from harness.records.cells import Case

_FOLDER = "tensors"


def staged_stem(stage: Path, case: Case, operand: str) -> Path:
    """The file of operand "a" or "b" has this name, and its torch dtype as a suffix."""
    # A cast's "a" is the named tensor itself. A GEMM's is the activations that go with it.
    key = f"{case['inputs']}\0{case['tensor']}\0{'n' in case}\0{operand}".encode(
        errors="surrogatepass"
    )
    return stage / _FOLDER / hashlib.sha256(key).hexdigest()
