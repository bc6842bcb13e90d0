"""The public Python API. `harness`, `matrix` and `reports` are private and free to change."""

import importlib
from typing import TYPE_CHECKING, Any

from matrix import __version__

if TYPE_CHECKING:
    from harness.formats import quantize

__all__ = ["__version__", "quantize"]

# Loaded on first use, so that importing narrowbench does not need torch.
_HOMES = {"quantize": "harness.formats"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'narrowbench' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"narrowbench.{name} needs PyTorch: pip install torch", name="torch"
        ) from error


if __name__ == "__main__":
    from matrix.cli import app

    app(prog_name="narrowbench")
