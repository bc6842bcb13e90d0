"""The matrix, the suites and the models, read from TOML."""

import functools
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from harness.records.cells import Cell, Device
from harness.records.job import adapter_key
from matrix import paths
from matrix.errors import UsageError
from matrix.user_files import read_text


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


# These pass through a shell in the image recipe.
_Word = Annotated[str, StringConstraints(pattern=r"^[\w.+-]+$")]


class SourceBuild(_Table):
    """Packages that have no wheel. They are built against the rest of the lock."""

    packages: list[_Word]
    variables: dict[_Word, _Word] = {}


class Pin(_Table):
    requires: list[str]
    toolchain: str | None = None


class Vendor(_Table):
    default: str
    libraries: list[str]
    implementations: list[str]
    versions: dict[str, Pin]
    source_build: SourceBuild | None = None


class Implementation(_Table):
    adapter: str
    modes: str = "*"


class Ceiling(_Table):
    op: str
    impl: str
    shapes: dict[Device, str]
    only_if_planned: bool = False  # Measured only where other cells have its operation.


class Companion(_Table):
    """Another operation on a suite's shapes. It takes only these of the suite's fields."""

    op: str
    fields: list[str]


class Yardstick(Companion):
    impl: str


class Alias(_Table):
    """A name for one value of a field, on one implementation."""

    value: str
    impl: str


class Suite(_Table):
    description: str
    op: str
    also: list[Companion] = []
    yardsticks: list[Yardstick] = []
    shapes: list[str] = []  # Without any, those of the default model.
    m: list[int] = []  # Empty where a model's layers do not give the shapes.
    quick_shapes: list[str]
    cpu_shapes: list[str]
    fields: dict[str, list[int | str]]
    defaults: dict[str, list[int | str]] = {}
    aliases: dict[str, dict[str, Alias]] = {}

    @property
    def ops(self) -> list[str]:
        return [self.op, *(companion.op for companion in self.also)]


class Models(_Table):
    models: dict[str, list[Annotated[str, StringConstraints(pattern=r"^\d+(\*x\d+|x\d+\*)$")]]]
    configs: dict[str, dict[str, int | str]]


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
    source_build: SourceBuild | None = None
    label: str = ""  # Names a user's own build, which runs beside the pin.

    @property
    def name(self) -> str:
        return f"{self.vendor}-{self.version}{'+' * bool(self.label)}{self.label}"

    @property
    def names(self) -> list[str]:
        return [self.vendor, self.name] if self.is_default else [self.name]


class Matrix(_Table):
    harness_requires: list[str]
    toolchains: dict[str, list[str]]
    vendors: dict[str, Vendor]
    implementations: dict[str, dict[str, Implementation]]  # By operation, then by name.
    ceilings: list[Ceiling]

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

    def environments(self) -> list[Environment]:
        return [
            Environment(
                vendor=name,
                version=version,
                is_default=version == vendor.default,
                requires=[
                    *pin.requires,
                    *self.harness_requires,
                    *(self.toolchains[pin.toolchain] if pin.toolchain else []),
                ],
                libraries=vendor.libraries,
                implementations=self._matching(vendor.implementations),
                folder=paths.RECIPES / f"{name}-{version}",
                source_build=vendor.source_build,
            )
            for name, vendor in self.vendors.items()
            for version, pin in vendor.versions.items()
        ]

    def adapters(self, cells: Iterable[Cell]) -> dict[str, str]:
        return {
            adapter_key(cell.op, cell.impl): self.implementations[cell.op][cell.impl].adapter
            for cell in cells
        }

    def runnable(self, suites: dict[str, Suite], envs: list[Environment]) -> list[str]:
        """The suites that one of the environments has an implementation for."""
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
                raise UsageError(f"unknown environment {name!r}; choose from {', '.join(known)}")
        return list({known[name].name: known[name] for name in names or self.vendors}.values())


def load_matrix(path: Path = paths.PACKAGE / "matrix.toml") -> Matrix:
    return _load(Matrix, path)


def load_suites() -> dict[str, Suite]:
    files = sorted((paths.PACKAGE / "suites").glob("*.toml"))
    return {path.stem: _load(Suite, path) for path in files}


@functools.cache
def load_models() -> Models:
    return _load(Models, paths.PACKAGE / "models.toml")


_Model = TypeVar("_Model", bound=_Table)


def _load(model: type[_Model], path: Path) -> _Model:
    try:
        table: dict[str, Any] = tomllib.loads(read_text(path))
        return model.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "top level"
        raise UsageError(f"{path}: {where}: {first['msg']}") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from error
