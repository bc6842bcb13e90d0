"""An adapter states what it needs, prepares layouts and decodes. It never times or counts.

Vendors are imported inside each adapter, after its needs have been checked.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from harness.records.cells import Case

Capability = tuple[int, int]


class UnsupportedError(Exception):
    """The implementation cannot do this case on this device. That is not a failure."""


@dataclass(frozen=True)
class Prepared:
    run: Callable[[], Any]  # The only code that is timed.
    decode: Callable[[Any], Tensor] = lambda raw: raw
    library: str | None = None  # The name and version of the module that was really loaded.
    tuned: bool | None = None  # None for a kernel that has no tuning files.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Needs:
    """Decorates a prepare function. Gates rest on the hardware, never on a call not raising."""

    min_capability: Capability | None = None  # None admits the CPU too.
    max_capability: Capability | None = None
    multiples: Mapping[str, int] = field(default_factory=dict)

    def __call__(self, prepare: Callable[[Any], Prepared]) -> "Adapter":
        return Adapter(prepare, self)

    def require(self, case: Case, capability: Capability | None) -> None:
        self._require_hardware(capability)
        for name, multiple in self.multiples.items():
            if int(case[name]) % multiple:
                raise UnsupportedError(
                    f"needs {name.upper()} to be a multiple of {multiple}; it is {case[name]}"
                )

    def _require_hardware(self, found: Capability | None) -> None:
        low, high = self.min_capability, self.max_capability
        if low is None or (found and low <= found <= (high or found)):
            return
        upper = "" if high == low else f" to {_dotted(high)}" if high else " or later"
        device = f"this GPU is {_dotted(found)}" if found else "this is a CPU run"
        raise UnsupportedError(f"needs compute capability {_dotted(low)}{upper}; {device}")


@dataclass(frozen=True)
class Adapter:
    prepare: Callable[[Any], Prepared]
    needs: Needs


def _dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


def load(address: str) -> Adapter:
    module, _, name = address.partition(":")
    adapter: Adapter = getattr(importlib.import_module(module), name)
    return adapter


def version_of(name: str) -> str:
    return f"{name} {importlib.import_module(name).__version__}"
