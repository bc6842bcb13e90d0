"""Where narrowbench's own files are, in a checkout or an installed wheel."""

import os
from pathlib import Path

import narrowbench

PACKAGE = Path(narrowbench.__file__).absolute().parent
# In a checkout, the package's folders are links to those at the top of the repository.
IS_CHECKOUT = (PACKAGE / "harness").is_symlink()
ROOT = PACKAGE.parent
HARNESS, MATRIX, RECIPES = ((PACKAGE / name).resolve() for name in ("harness", "matrix", "recipes"))


def cache_root() -> Path:
    if chosen := os.environ.get("NARROWBENCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowbench"
