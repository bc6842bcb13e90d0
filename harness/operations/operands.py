"""The unquantised matrices of a case."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.inputs import gaussian, with_outliers
from harness.records.cells import Case, UnsupportedError
from harness.records.tensors import staged_stem

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STAGE = Path(__file__).resolve().parents[2]


def operand(case: Case, name: str, device: torch.device) -> Tensor:
    """Give "a", which is M x K, or "b", which is N x K, in the case's dtype."""
    shape = int(case["m" if name == "a" else "n"]), int(case["k"])
    dtype = DTYPES[str(case.get("dtype", "bf16"))]
    if "tensor" in case and (file := _staged_file(case, name)):
        stored = torch.from_numpy(np.fromfile(file, np.uint8)).view(getattr(torch, file.suffix[1:]))
        matrix = stored.view(shape).to(device).to(dtype)
        if not matrix.isfinite().all():
            raise UnsupportedError(f"{case['tensor']} holds NaN or infinity as {dtype}")
        return matrix
    generate = with_outliers if case.get("inputs") == "outliers" else gaussian
    return generate(*shape, name, device).to(dtype)


def _staged_file(case: Case, name: str) -> Path | None:
    """Only the activations of a GEMM may be missing: then they are Gaussian."""
    stem = staged_stem(STAGE, case, name)
    found = next(stem.parent.glob(f"{stem.name}.*"), None)
    if found is None and not (name == "a" and "n" in case):
        raise FileNotFoundError(f"the tensor {case['tensor']} did not reach the worker")
    return found
