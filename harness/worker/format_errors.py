"""What each format costs on given matrices."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.formats import hadamard, quantize
from narrowbench.harness.judges.accuracy import errors
from narrowbench.harness.operations.operands import cast_source
from narrowbench.harness.records.cases import Case

_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "FP8 1x128": ("fp8-block", {"block": (1, 128)}),
    "FP8 128x128": ("fp8-block", {"block": (128, 128)}),
    "MXFP8 FLOOR": ("mxfp8", {"scaling": "floor"}),
    "MXFP8 RCEIL": ("mxfp8", {"scaling": "rceil"}),
    "MXFP4 FLOOR": ("mxfp4", {"scaling": "floor"}),
    "MXFP4 RCEIL": ("mxfp4", {"scaling": "rceil"}),
    "NVFP4": ("nvfp4", {}),
}


def measure(cases: list[Case]) -> Iterator[dict[str, list[float]]]:
    """Give, for each case and format, the error without and with the transform."""
    for case in cases:
        x = cast_source(case, torch.device("cpu"))
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % hadamard.SIZE))
        # The transform is orthogonal, so undoing it would not change an error.
        both = x, hadamard.hadamard_transform(padded)
        yield {label: [_error(y, *format) for y in both] for label, format in _FORMATS.items()}


def _error(x: Tensor, format: str, options: dict[str, Any]) -> float:
    return errors(quantize(x, format, **options).dequantize(), x).whole
