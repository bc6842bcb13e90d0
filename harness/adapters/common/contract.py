"""Helpers for the `contract.py` of a vendor's package, which the contract check looks for.

`set_up(launches)` imports the compiled extensions by name, and replaces what needs a device.
`COMPARISONS` test our layouts against the vendor's own CPU code. Each says what it compared.
"""

import importlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.fake_gpu.launches import NoOutputError
from narrowbench.harness.formats.nvfp4 import Nvfp4Tensor, quantize_nvfp4


def ragged_nvfp4() -> Nvfp4Tensor:
    """Make an NVFP4 matrix whose scales need padding on both sides."""
    return quantize_nvfp4(gaussian(130, 160, "a", torch.device("cpu")))


def require_equal(ours: Tensor, theirs: Tensor, what: str) -> str:
    if ours.element_size() == theirs.element_size() == 1:
        ours, theirs = ours.view(torch.uint8), theirs.view(torch.uint8)
    torch.testing.assert_close(ours, theirs, rtol=2**-20, atol=0, msg=lambda m: f"{what}: {m}")
    return what


def stop_at(module: str, function: str, work: str) -> None:
    """End the check of a call at a function that cannot do without a GPU."""

    def stop(*args: Any, **options: Any) -> NoReturn:
        raise NoOutputError(f"the layer, up to {work}")

    vars(importlib.import_module(module))[function] = stop
