"""Undo what a user's code changes in its process, before anything is judged or timed.

This stops accidents and patches. It is no sandbox: code that sets out to defeat it can.
"""

import builtins
import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _python_dispatch

from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.records.reasons import Reason

_OURS = "narrowbench.harness"
_OUR_PARTS = ("base", "checking", "formats", "judges", "measuring", "operations", "timing")
# What the judges and the timers call.
_THEIRS = (
    *("builtins", "dataclasses", "hashlib", "math", "operator", "statistics", "time"),
    *("torch", "torch._C", "torch.cuda", "torch.linalg", "torch.nn.functional"),
    "torch.autograd.profiler",
)
_CLASSES = (torch.Tensor, torch.cuda.Event, torch.cuda.CUDAGraph, torch.autograd.profiler.profile)
# torch.compile wraps these itself.
_UNWATCHED = {"manual_seed", "_", "__warningregistry__"}
_ABSENT: Any = object()


@dataclass(frozen=True)
class _Setting:
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    # Whether leaving it changed would alter the results of the code that runs next.
    is_fault: bool = True


def _pop_function_modes(depth: int) -> None:
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()


def _pop_dispatch_modes(depth: int) -> None:
    while torch._C._len_torch_dispatch_stack() > depth:
        _python_dispatch._pop_mode()


def _autocast(device: str) -> _Setting:
    return _Setting(
        "autocast",
        lambda: torch.is_autocast_enabled(device),
        lambda enabled: torch.set_autocast_enabled(device, enabled),
    )


_SETTINGS = [
    _Setting(
        "torch's function modes or default device",
        torch._C._len_torch_function_stack,
        _pop_function_modes,
    ),
    _Setting("torch's dispatch modes", torch._C._len_torch_dispatch_stack, _pop_dispatch_modes),
    *map(_autocast, ("cpu", "cuda")),
    _Setting("torch's default dtype", torch.get_default_dtype, torch.set_default_dtype),
    _Setting(
        "the flushing of subnormals",
        lambda: sys.float_info.min / len("two") == 0,
        torch.set_flush_denormal,
        is_fault=False,
    ),
]


class _Namespace:
    """A module, a class or a table, as it was."""

    def __init__(self, name: str, owner: Any, *, is_ours: bool) -> None:
        self._name, self._owner, self._is_ours = name, owner, is_ours
        self._live = owner if isinstance(owner, dict) else vars(owner)
        self._seen = dict(self._live)

    def restore(self) -> Iterator[str]:
        """Put back what had been replaced, and give its names."""
        live, seen = self._live, self._seen
        if len(live) == len(seen) and all(map(operator.is_, live.values(), seen.values())):
            return
        for key in [*seen, *(key for key in live if key not in seen)]:
            old, new = seen.get(key, _ABSENT), live.get(key, _ABSENT)
            if old is not new and self._matters(key, old):
                self._put(key, old)
                yield f"{self._name}.{key}"
        self._seen = dict(live)

    def _matters(self, key: Any, old: Any) -> bool:
        if key in _UNWATCHED:
            return False
        if old is not _ABSENT:
            return self._is_ours or callable(old) or isinstance(old, ModuleType | property)
        # A new name matters if it hides an inherited or a built-in one.
        hidden = self._owner.__mro__[1:] if isinstance(self._owner, type) else [builtins]
        return isinstance(key, str) and any(hasattr(other, key) for other in hidden)

    def _put(self, key: Any, value: Any) -> None:
        is_table = isinstance(self._owner, MutableMapping)
        if value is _ABSENT:
            (operator.delitem if is_table else delattr)(self._owner, key)
        else:
            (operator.setitem if is_table else setattr)(self._owner, key, value)


class Guard:
    """A snapshot of the process's functions and settings, from which they are restored.

    Make one before any of the user's code has been imported.
    """

    def __init__(self) -> None:
        ours = list(_our_modules())
        self._spaces = [
            *(_Namespace(name, importlib.import_module(name), is_ours=False) for name in _THEIRS),
            *(_Namespace(kind.__name__, kind, is_ours=False) for kind in _CLASSES),
            *(_Namespace(name, owner, is_ours=True) for name, owner in _our_namespaces(ours)),
        ]
        self._code = {
            value: value.__code__
            for _, owner in _our_namespaces(ours)
            for value in (owner if isinstance(owner, dict) else vars(owner)).values()
            if isinstance(value, FunctionType)
        }
        self._settings = [(setting, setting.read()) for setting in _SETTINGS]
        self._operators = _replaced_operators()
        # Both last as long as the process, which runs one kernel.
        self.notes: dict[str, None] = {}
        self._fault: Reason | None = None

    def restore(self) -> list[str]:
        """Put functions and settings back, and name the functions that had been replaced."""
        replaced = [name for space in self._spaces for name in space.restore()]
        for function, code in self._code.items():
            if function.__code__ is not code:
                function.__code__ = code
                replaced.append(function.__qualname__)
        self.notes |= dict.fromkeys(f"replaces {name}; that was undone" for name in replaced)
        for setting, value in self._settings:
            if setting.read() != value:
                setting.write(value)
                if setting.is_fault:
                    self._fault = self._fault or Reason.of("left-setting", name=setting.name)
                else:
                    self.notes[f"changes {setting.name}; that was undone"] = None
        if added := _replaced_operators() - self._operators:
            self._fault = self._fault or Reason.of("overrides-operator", name=min(added))
        return replaced

    def require_no_fault(self) -> None:
        if self._fault:
            raise WrongResultError(self._fault)


def _replaced_operators() -> set[str]:
    """Give the ATen operators that Python code has overridden on the CPU or the GPU.

    Importing torch.compile registers kernels for the meta device, which no judge uses.
    """
    keys = (key for key in torch.library._impls if key.startswith("aten/"))
    return {key for key in keys if key.rpartition("/")[2] in ("", "CPU", "CUDA")}


def _our_modules() -> Iterator[ModuleType]:
    yield importlib.import_module(f"{_OURS}.adapters.user.kernels")
    yield importlib.import_module(f"{_OURS}.adapters.common.layouts")
    for part in _OUR_PARTS:
        yield (package := importlib.import_module(f"{_OURS}.{part}"))
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            yield importlib.import_module(module.name)


def _our_namespaces(modules: list[ModuleType]) -> Iterator[tuple[str, Any]]:
    for module in modules:
        yield module.__name__, module
        for name, value in vars(module).items():
            is_class = isinstance(value, type) and value.__module__ == module.__name__
            if is_class or (isinstance(value, dict) and not name.startswith("__")):
                yield f"{module.__name__}.{name}", value
