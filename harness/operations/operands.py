"""The unquantised matrices of a case."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from narrowbench.harness.base.inputs import gaussian, with_outliers
from narrowbench.harness.formats.stored import dequantize_stored
from narrowbench.harness.formats.weights import FORMATS, WeightFormat, int4_format
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.operations.int4 import GROUP_SIZE, SYMMETRIC
from narrowbench.harness.records.tensors import INDEX, Part, staged_piece, staged_stem

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STAGE = Path(__file__).resolve().parents[3]


def dtype_of(case: Case) -> torch.dtype:
    return DTYPES[str(case.get("dtype", "bf16"))]


def weight_format(name: str, case: Case) -> WeightFormat:
    if name != "int4":
        return FORMATS[name]
    size, scheme = int(case.get("group_size", GROUP_SIZE)), str(case.get("scheme", SYMMETRIC))
    return int4_format(size, scheme, dtype_of(case))


def cast_source(case: Case, device: torch.device) -> Tensor:
    """Give the M x K matrix to cast."""
    return _matrix(case, "m", "a", _named_file(case), device)


def weight(case: Case, device: torch.device) -> Tensor:
    """Give the N x K weight."""
    return _matrix(case, "n", "b", _named_file(case), device)


def activations(case: Case, device: torch.device) -> Tensor:
    """Give the M x K activations. They are generated if the user's file has none for its weight."""
    return _matrix(case, "m", "a", _staged_file(case, "activations"), device)


def stored_matrix(case: Case, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    """Give the user's own matrix, if the case names one."""
    file = _named_file(case)
    return _stored(case, file, shape, device) if file else None


def _matrix(case: Case, rows: str, stream: str, file: Path | None, device: torch.device) -> Tensor:
    shape = int(case[rows]), int(case["k"])
    if file is None:
        generate = with_outliers if case.get("inputs") == "outliers" else gaussian
        return generate(*shape, stream, device).to(dtype_of(case))
    return _stored(case, file, shape, device)


def _stored(case: Case, file: Path, shape: tuple[int, int], device: torch.device) -> Tensor:
    dtype = dtype_of(case)
    stored = _dequantized(file, shape) if file.suffix == INDEX else _read(file, file.suffix[1:])
    matrix = stored.view(shape).to(device).to(dtype)
    if not matrix.isfinite().all():
        raise UnsupportedError(f"{case['tensor']} holds NaN or infinity as {dtype}")
    return matrix


def _read(file: Path, dtype: str) -> Tensor:
    return torch.from_numpy(np.fromfile(file, np.uint8)).view(getattr(torch, dtype))


def _dequantized(file: Path, shape: tuple[int, int]) -> Tensor:
    index = json.loads(file.read_text())
    pieces = {
        role: _read(staged_piece(file, role), dtype).view(sides)
        for role, (dtype, sides) in index["pieces"].items()
    }
    return dequantize_stored(index["packing"], pieces, shape, index["block"]).contiguous()


def _named_file(case: Case) -> Path | None:
    file = _staged_file(case, "named")
    if file is None and "tensor" in case:
        raise FileNotFoundError(f"the tensor {case['tensor']} did not reach the worker")
    return file


def _staged_file(case: Case, part: Part) -> Path | None:
    if "tensor" not in case:
        return None
    stem = staged_stem(STAGE, case, part)
    return next(stem.parent.glob(f"{stem.name}.*"), None)
