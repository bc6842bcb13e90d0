"""Let the modules of a user's folder import each other by their plain names.

The folder is the package `narrowbench_user.FOLDER`. A plain name becomes another name for the same
module, so `import helper` and `from . import helper` agree. Each kernel has a process of its own,
so two folders' helpers never meet.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from narrowbench.harness.records.job import USER_PACKAGE

# The check depends on these, so no file of the user's may stand in for one.
_RESERVED = {*sys.stdlib_module_names, "narrowbench", "numpy", "pynvml", "torch", "triton"}


def import_module(name: str) -> ModuleType:
    package, *inner = name.split(".")
    if package == USER_PACKAGE:
        _offer_plain_names(Path(importlib.import_module(package).__path__[0], inner[0]))
    return importlib.import_module(name)


@functools.cache
def _offer_plain_names(folder: Path) -> None:
    if folder.is_dir():
        package = f"{USER_PACKAGE}.{folder.name}"
        homes = {folder.name: package} if _is_importable(folder) else {}
        homes |= {
            path.stem: f"{package}.{path.stem}" for path in folder.iterdir() if _is_importable(path)
        }
        sys.meta_path.insert(0, _PlainNames({n: homes[n] for n in homes.keys() - _RESERVED}))


def _is_importable(path: Path) -> bool:
    """Tell whether a file or folder can be imported by its plain name.

    As in Python, a folder without an __init__.py gives way to an installed package.
    """
    if not path.is_dir():
        return path.suffix == ".py"
    return "." not in path.name and (
        (path / "__init__.py").exists()
        or (any(path.rglob("*.py")) and PathFinder.find_spec(path.name) is None)
    )


class _PlainNames(MetaPathFinder, Loader):
    def __init__(self, homes: dict[str, str]) -> None:
        # A package that is loaded already must not get its further parts from elsewhere.
        self._homes = {name: home for name, home in homes.items() if name not in sys.modules}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, dot, rest = fullname.partition(".")
        if top not in self._homes:
            return None
        return ModuleSpec(fullname, self, loader_state=f"{self._homes[top]}{dot}{rest}")

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        del sys.modules[module.__name__]  # Or a circular import would keep this empty one.
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
