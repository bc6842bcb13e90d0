"""Where narrowbench's own files are, in a checkout or an installed wheel."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE.parent
HARNESS = ROOT / "harness"
IS_CHECKOUT = not (PACKAGE / "recipes").is_dir()
RECIPES = ROOT / "docker" if IS_CHECKOUT else PACKAGE / "recipes"


def cache_root() -> Path:
    if chosen := os.environ.get("NARROWBENCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowbench"
