"""Adapters call the vendors' kernels. Each vendor has one package here.

An adapter states what it needs, prepares layouts and decodes. It never times or counts.
Vendors are imported inside each adapter, after its needs have been checked.
"""

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import cuda  # The name torch is taken here, by the package of its adapters.

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import UnmetNeedError, UnsupportedError, require_multiples
from narrowbench.harness.records.job import USER_PACKAGE, resolve
from narrowbench.harness.records.reasons import Reason

Capability = tuple[int, int]
HOPPER, BLACKWELL, DESKTOP_BLACKWELL = (9, 0), (10, 0), (12, 0)


@dataclass(frozen=True)
class Prepared:
    run: Callable[[], Any]  # The only code that is timed.
    decode: Callable[[Any], Any] = lambda raw: raw  # To the form that the judge takes.
    library: str | None = None  # The name and version of the module that was really loaded.
    tuned: bool | None = None  # None for a kernel that has no tuning files.
    notes: tuple[str, ...] = ()
    dispatched: str | None = None  # The kernel that an engine's layer chose.
    # What a default would have chosen, had it FlashInfer's cubins.
    lacked_kernel: str | None = None
    is_newer_ptx: bool = False  # Whether it needs a newer driver than the rest of its library.
    skipped_probes: tuple[str, ...] = ()  # Their inputs are not legal for what was prepared.
    # Whether it is compiled for this shape and layout alone, so that no other would test it.
    per_shape: bool = False
    # What an engine does once in a step for all its layers, from the lengths and the page table.
    plan: Callable[[], None] | None = None
    # What a server captures of the step in a CUDA graph, to replay it after each later plan.
    captured: Callable[[], Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an adapter needs of the GPU and the case. It decorates a prepare function.

    Gates rest on the hardware, never on a call not raising.
    """

    min_capability: Capability | None = None  # None admits the CPU too.
    max_capability: Capability | None = None
    on_cpu: bool = False  # Whether the CPU will do, although not every GPU does.
    multiples: Mapping[str, int] = field(default_factory=dict)
    values: Mapping[str, Sequence[int | str]] = field(default_factory=dict)

    def __call__(self, prepare: Callable[[Any], Prepared]) -> "Adapter":
        return Adapter(prepare, self)

    def require_case(self, case: Case) -> None:
        require_multiples(case, self.multiples)
        for name, allowed in self.values.items():
            if name in case and case[name] not in allowed:
                values = {"needed": " or ".join(map(str, allowed)), "found": case[name]}
                raise UnmetNeedError(Reason.of("other-value", name=name, **values))

    def takes(self, case: Case) -> bool:
        with contextlib.suppress(UnmetNeedError):
            self.require_case(case)
            return True
        return False

    def admit(self, case: Case, found: Capability | None, *, lift_gates: bool) -> list[str]:
        """Raise if the cell cannot run. Give the notes for its row."""
        refusal = self.hardware_refusal(found)
        if refusal and not lift_gates:
            raise UnmetNeedError(refusal)
        self.require_case(case)
        return [f"hardware gate lifted: {refusal}"] if refusal else []

    def hardware_refusal(self, found: Capability | None) -> Reason | None:
        low, high = self.min_capability, self.max_capability
        if low is None or (low <= found <= (high or found) if found else self.on_cpu):
            return None
        upper = "" if high == low else f" to {dotted(high)}" if high else " or later"
        if found is None:
            return Reason.of("no-gpu", needed=dotted(low) + upper)
        return Reason.of("other-gpu", needed=dotted(low) + upper, found=dotted(found))


@dataclass(frozen=True)
class Adapter:
    prepare: Callable[[Any], Prepared]
    needs: Needs
    is_users: bool = False
    named_arguments: tuple[str, ...] = ()  # Of a user's function.


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """One value of an engine's flag, as the vendor's file in `matrix/vendors/` declares it."""

    flag: str
    value: str
    is_default: bool
    kernel: str = ""  # A pattern for how the name of the kernel that it promises begins.
    variables: Mapping[str, str] = field(default_factory=dict)

    def require_kernel(self, name: str) -> None:
        """Refuse a layer in which the engine has put another kernel than the flag's."""
        if not re.match(self.kernel, name):
            fields = {"flag": self.flag, "value": self.value, "kernel": name}
            raise UnsupportedError(Reason.of("other-kernel", **fields))


def dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


def load(address: str) -> Adapter:
    """Give the adapter at an address. That of a backend ends in its options, as JSON."""
    if address.startswith(f"{USER_PACKAGE}."):
        from narrowbench.harness.adapters.user import kernels

        return kernels.load(address)
    function, _, text = address.partition(" ")
    if not text:
        adapter: Adapter = resolve(function)
        return adapter
    options = json.loads(text)
    needs: dict[str, Any] = {
        name: tuple(value) if name.endswith("capability") else value
        for name, value in options.pop("needs").items()
    }
    return Adapter(partial(resolve(function), BackendOptions(**options)), Needs(**needs))


def preload(address: str) -> None:
    """Import the vendor modules that an adapter's module lists in `SLOW_IMPORTS`."""
    module = sys.modules.get(f"narrowbench.{address.partition(':')[0]}")
    for name in getattr(module, "SLOW_IMPORTS", ()):
        # The adapter meets the same fault again, and its row gets the reason.
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def version_of(name: str) -> str:
    return f"{name} {importlib.import_module(name).__version__}"


def release_of(name: str) -> tuple[int, ...]:
    """Give the leading numbers of a module's version."""
    return tuple(map(int, re.findall(r"\d+", importlib.import_module(name).__version__)[:3]))


def require_gpu(low: Capability, library: str) -> None:
    """Refuse a GPU below `low`, for a gate that depends on the library's version."""
    if refusal := Needs(min_capability=low).hardware_refusal(cuda.get_device_capability()):
        raise UnsupportedError(Reason.of("other-gpu-in-release", library=library, **refusal.fields))


def require_8_bit_tensor_cores(format: str) -> None:
    """Refuse FP8 before Ada, and INT8 after Hopper, for which the engines build no such kernel."""
    found = cuda.get_device_capability()
    if format == "int8-channel" and found > HOPPER:
        raise UnmetNeedError("needs compute capability 9.0 or earlier for INT8")
    if format != "int8-channel" and (
        refusal := Needs(min_capability=(8, 9)).hardware_refusal(found)
    ):
        raise UnmetNeedError(refusal)


def require_stochastic_rounding() -> None:
    if cuda.get_device_capability() > (10, 3):
        raise UnmetNeedError("needs an instruction for stochastic rounding that this GPU lacks")
