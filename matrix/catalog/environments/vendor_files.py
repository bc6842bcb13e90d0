"""Read `matrix/vendors/`: one file for each vendor, with its pins, kernels and engine's flags."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, StringConstraints

from narrowbench.harness.records.job import vendor_package
from narrowbench.matrix.base import paths
from narrowbench.matrix.catalog.toml_files import OperationName, TomlTable, load_table
from narrowbench.reports.analysis.advice.engines import Backend, Flag

VENDORS = paths.MATRIX / "vendors"

# These pass through a shell in the image recipe.
_Word = Annotated[str, StringConstraints(pattern=r"^[\w.+-]+$")]
# A vendor and a version become a folder's name and an image's.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+([._-][a-z0-9]+)*$", max_length=60)]
_Version = Annotated[str, StringConstraints(pattern=r"^\d+(\.\d+)*$")]
# An option, such as --index-url, would put a host or a token in the results.
Requirement = Annotated[str, StringConstraints(pattern=r"^\w[^\n\r:@]*$")]


class SourceBuild(TomlTable):
    """Packages that have no wheel. They are built against the rest of the lock."""

    packages: list[_Word]
    variables: dict[_Word, _Word] = {}


class Pin(TomlTable):
    requires: list[Requirement]
    toolchain: str | None = None
    ptx_cuda: _Version | None = None  # The CUDA that a driver needs, for kernels that are only PTX.
    without: list[_Word] = []  # Declared dependencies to leave out, since no kernel needs them.


class Vendor(TomlTable):
    """The part of a vendor that a user's matrix file can state too."""

    default: str  # The newest release that can be installed from the index.
    libraries: list[str]  # The packages whose versions a report shows.
    implementations: list[str]  # Globs of those that it runs.
    versions: dict[Name, Pin]
    oldest: _Version | None = None
    source_build: SourceBuild | None = None


class KernelEntry(TomlTable):
    """A kernel that is called alone, and that no flag selects."""

    adapter: str  # As module:name, within the vendor's package.
    only_for: dict[str, str] = {}  # As in `Implementation`.


class BackendEntry(TomlTable):
    """One value of a flag. `run`, `advise`, `tune` and the adapter all read this one entry."""

    value: str
    variables: dict[str, str] = {}  # That go with it.
    implementations: dict[OperationName, str]  # Its name in each operation.
    # In place of a layer's own operation, as where it leaves the activations in BF16.
    measured_as: dict[OperationName, OperationName] = {}
    kernel: str | None = None  # A pattern for the kernel that it promises. By default, its value.
    needs: dict[str, Any] = {}  # The arguments of `Needs`.
    needs_for: dict[OperationName, dict[str, Any]] = {}  # More of them, in one operation.
    # As in `Implementation`. `advise` does not try one that needs a field to be set.
    only_for: dict[str, str] = {}
    # The operations in which `run` takes it only if --impl gives its whole name.
    on_request: list[OperationName] = []
    slow_for: list[Literal["run", "advise"]] = []  # The commands that take it only with --slow.
    is_advised: bool = True
    formats: list[str] | None = None  # That `advise` tries it on. By default, all that it takes.
    only_with: dict[str, list[str]] = {}  # The values that other flags must have beside it.
    rounding: str | None = None  # Why its error is larger than the default's.
    is_tunable: bool = False

    def as_backend(self) -> Backend:
        return Backend(
            value=self.value,
            impls=self.implementations,
            measured_as=self.measured_as,
            formats=self.formats or self.needs.get("values", {}).get("format"),
            variables=self.variables,
            only_with=self.only_with,
            is_slow="advise" in self.slow_for,
            rounding=self.rounding,
            is_tunable=self.is_tunable,
            min_capability=self.needs.get("min_capability"),
            max_capability=self.needs.get("max_capability"),
        )


class FlagEntry(TomlTable):
    name: str
    kind: str  # Of the layers that it chooses kernels for.
    adapters: dict[OperationName, str]  # Each takes a `BackendOptions` and the inputs.
    backends: list[BackendEntry]  # The first is the default.

    def as_flag(self) -> Flag:
        advised = (x for x in self.backends if x.is_advised and not any(x.only_for.values()))
        default, *others = (entry.as_backend() for entry in advised)
        return Flag(name=self.name, kind=self.kind, default=default, backends=others)

    def address(self, op: str, entry: BackendEntry) -> str:
        """Give the adapter's address within the vendor's package, with the backend's options."""
        is_default = entry is self.backends[0]
        options = {
            "flag": self.name,
            "value": entry.value,
            "is_default": is_default,
            "kernel": entry.kernel or ("" if is_default else f"{entry.value}$"),
            "variables": entry.variables,
            "needs": entry.needs | entry.needs_for.get(op, {}),
        }
        return f"{self.adapters[op]} {json.dumps(options)}"


class EngineEntry(TomlTable):
    """A serving engine's flags. Its other keys are those of `EngineSpec`."""

    model_config = ConfigDict(extra="allow")
    flags: list[FlagEntry]


class VendorFile(Vendor):
    kernels: dict[OperationName, dict[str, KernelEntry]] = {}
    engine: EngineEntry | None = None

    def implementation_tables(self, vendor: str) -> dict[str, dict[str, dict[str, Any]]]:
        """Give the fields of each `Implementation`, by its operation and then by its name."""
        package = vendor_package(vendor)
        found: dict[str, dict[str, dict[str, Any]]] = {
            op: {
                name: {"adapter": f"{package}.{entry.adapter}", "only_for": entry.only_for}
                for name, entry in entries.items()
            }
            for op, entries in self.kernels.items()
        }
        for flag in self.engine.flags if self.engine else []:
            for entry in flag.backends:
                for op, name in entry.implementations.items():
                    found.setdefault(op, {})[name] = {
                        "adapter": f"{package}.{flag.address(op, entry)}",
                        "on_request": op in entry.on_request,
                        "only_for": entry.only_for,
                        "is_slow": "run" in entry.slow_for,
                    }
        return found


def read_vendor_files(first: list[str]) -> dict[str, VendorFile]:
    """Read every vendor's file. Those that `first` does not name follow it, by their names."""
    names = dict.fromkeys([*first, *sorted(file.stem for file in VENDORS.glob("*.toml"))])
    return {name: load_table(VendorFile, VENDORS / f"{name}.toml") for name in names}
