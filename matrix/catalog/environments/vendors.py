"""The matrix: vendors, their pins, and the implementations that each runs."""

import difflib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from pydantic import (
    PrivateAttr,
    model_validator,
)

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.job import USER_PACKAGE, adapter_key
from narrowbench.harness.records.operations.description import Description
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.environments.vendor_files import (
    Name,
    Requirement,
    SourceBuild,
    Vendor,
    VendorFile,
    read_vendor_files,
)
from narrowbench.matrix.catalog.inputs.shape_text import WrittenShape
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.catalog.toml_files import TomlTable, parse_table, validate

_SHARED = paths.MATRIX / "matrix.toml"


class Implementation(TomlTable):
    adapter: str
    only_for: dict[str, str] = {}  # A glob for each field that limits it. An absent field is "".
    on_request: bool = False
    is_slow: bool = False  # To compile. An engine's default runs it all the same.

    @property
    def is_users(self) -> bool:
        return self.adapter.startswith(USER_PACKAGE)

    def takes(self, case: Case, operation: Description) -> bool:
        mode = str(case.get("mode", ""))
        # A user's kernel is told the format to write, so it takes no mode that has none.
        lacks_format = mode in operation.modes and not operation.modes[mode].format
        fits = (fnmatchcase(str(case.get(name, "")), glob) for name, glob in self.only_for.items())
        return all(fits) and not (self.is_users and lacks_format)


class Ceiling(TomlTable):
    op: str
    impl: str
    shapes: dict[Device, WrittenShape]
    only_if_planned: bool = False  # Measured only where other cells have its operation.


@dataclass(frozen=True)
class Environment:
    """One vendor at one version."""

    vendor: str
    version: str
    is_default: bool
    requires: list[str]
    libraries: list[str]
    implementations: list[str]
    folder: Path
    toolchain: tuple[str, ...] = ()  # The part of `requires` that gives nvcc.
    # For a release that no matrix pins: the pin that it takes after.
    modelled_on: "Environment | None" = None
    source_build: SourceBuild | None = None
    label: str = ""  # Names a user's own build, which runs beside the pin.
    matrix_file: Path | None = None  # The user's own, if the pin is from there.
    without: tuple[str, ...] = ()
    ptx_cuda: str | None = None

    @property
    def name(self) -> str:
        return f"{self.vendor}-{self.version}{'+' * bool(self.label)}{self.label}"

    @property
    def names(self) -> list[str]:
        return [self.vendor, self.name] if self.is_default else [self.name]


class Matrix(TomlTable):
    harness_requires: list[str]
    toolchains: dict[str, list[Requirement]]
    vendors: dict[Name, Vendor]
    implementations: dict[str, dict[str, Implementation]]  # By operation, then by name.
    ceilings: list[Ceiling]
    _user_file: Path | None = PrivateAttr(None)
    _user_text: str | None = PrivateAttr(None)
    _given: dict[str, Environment] = PrivateAttr({})  # These stand before the tables' own.

    def extended_by(self, file: Path, text: str, built_in: list[Environment]) -> Self:
        """Give the matrix with a user's file recorded in it.

        The environments that are not `built_in` keep their locks beside the user's file.
        """
        self._user_file, self._user_text = file, text
        return self.including(built_in)

    def including(self, envs: list[Environment]) -> Self:
        matrix = self.model_copy()
        matrix._given = self._given | {env.name: env for env in envs}
        return matrix

    @property
    def user_files(self) -> dict[str, bytes]:
        return {} if self._user_text is None else {"matrix.toml": self._user_text.encode()}

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, vendor in self.vendors.items():
            if vendor.default not in vendor.versions:
                raise ValueError(f"the default of {name}, {vendor.default}, is not in its versions")
            if unknown := [glob for glob in vendor.implementations if not self._matching([glob])]:
                raise ValueError(f"{name} lists unknown implementations: {unknown}")
            for pin in vendor.versions.values():
                if pin.toolchain and pin.toolchain not in self.toolchains:
                    raise ValueError(f"{name} names the unknown toolchain {pin.toolchain!r}")
        for ceiling in self.ceilings:
            if ceiling.impl not in self.implementations.get(ceiling.op, {}):
                raise ValueError(
                    f"the ceiling {ceiling.op!r} has no implementation {ceiling.impl!r}"
                )
        return self

    def _matching(self, globs: list[str]) -> list[str]:
        names = dict.fromkeys(name for table in self.implementations.values() for name in table)
        return [name for glob in globs for name in names if fnmatchcase(name, glob)]

    def _located(self, env: Environment) -> Environment:
        if env.name in self._given:
            return replace(self._given[env.name], is_default=env.is_default)
        if self._user_file is None:
            return env
        folder = self._user_file.with_suffix(".locks") / env.name
        return replace(env, folder=folder, matrix_file=self._user_file)

    def environments(self) -> list[Environment]:
        envs = [
            Environment(
                vendor=name,
                version=version,
                is_default=version == vendor.default,
                requires=[
                    *pin.requires,
                    *self.harness_requires,
                    *(self.toolchains[pin.toolchain] if pin.toolchain else []),
                ],
                toolchain=tuple(self.toolchains.get(pin.toolchain or "", ())),
                libraries=vendor.libraries,
                implementations=self._matching(vendor.implementations),
                folder=paths.RECIPES / f"{name}-{version}",
                source_build=vendor.source_build,
                without=tuple(pin.without),
                ptx_cuda=pin.ptx_cuda,
            )
            for name, vendor in self.vendors.items()
            for version, pin in vendor.versions.items()
        ]
        releases = [env for env in self._given.values() if env.modelled_on]
        return [*map(self._located, envs), *releases]

    def adapters(self, cells: Iterable[Cell]) -> dict[str, str]:
        return {
            adapter_key(cell.op, cell.impl): self.implementations[cell.op][cell.impl].adapter
            for cell in cells
            if not cell.is_server
        }

    def is_users(self, cell: Cell) -> bool:
        return not cell.is_server and self.implementations[cell.op][cell.impl].is_users

    def runnable(self, suites: dict[str, Suite], envs: list[Environment]) -> list[str]:
        """Name the suites that one of the environments has an implementation for."""
        impls = {impl for env in envs for impl in env.implementations}
        return [
            name
            for name, suite in suites.items()
            if any(impls & self.implementations[op].keys() for op in suite.ops)
        ]

    def full_name(self, name: str) -> str:
        return self.select([name], own_builds=True)[0].name

    def select(self, names: list[str], *, own_builds: bool = False) -> list[Environment]:
        """Resolve names, keeping their order. No names means each vendor's default."""
        known = {name: env for env in self.environments() for name in env.names}
        for name in names:
            pin, _, label = name.partition("+")
            if own_builds and pin in known and re.fullmatch(r"[\w.-]{1,40}", label, re.ASCII):
                known[name] = replace(known[pin], label=label)
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                raise UsageError(
                    f"unknown environment {name!r}; choose from {', '.join(known)}, or name "
                    "another release as VENDOR-VERSION"
                    + "".join(f". The nearest name is {own}" for own in close)
                )
        return list({known[name].name: known[name] for name in names or self.vendors}.values())


@functools.cache
def _built_in() -> tuple[dict[str, Any], dict[str, VendorFile]]:
    shared = parse_table(read_text(_SHARED), _SHARED)
    return shared, read_vendor_files(shared.pop("first_vendors"))


def built_in_vendors() -> dict[str, VendorFile]:
    return _built_in()[1]


def built_in_table() -> dict[str, Any]:
    """Join matrix.toml and the vendors' files into the fields of a `Matrix`."""
    shared, files = _built_in()
    implementations: dict[str, dict[str, Any]] = {}
    for name, file in files.items():
        for op, table in file.implementation_tables(name).items():
            implementations.setdefault(op, {}).update(table)
    vendors = {name: x.model_dump(include=set(Vendor.model_fields)) for name, x in files.items()}
    return shared | {"vendors": vendors, "implementations": implementations}


def load_matrix() -> Matrix:
    return validate(Matrix, built_in_table(), _SHARED)
