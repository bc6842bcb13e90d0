"""The matrix and the suites, read from TOML."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from harness.records.cells import Device
from matrix import paths
from matrix.errors import UsageError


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
    run_on: list[str] = []
    unproven: str | None = None


class Ceiling(_Table):
    op: str
    impl: str
    shapes: dict[Device, str]


class Yardstick(_Table):
    op: str
    impl: str
    fields: list[str]


class Suite(_Table):
    description: str
    op: str
    shapes: list[str]
    quick_shapes: list[str]
    cpu_shapes: list[str]
    fields: dict[str, list[str]]
    yardsticks: list[Yardstick] = []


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

    @property
    def name(self) -> str:
        return f"{self.vendor}-{self.version}"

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
        known = {name for table in self.implementations.values() for name in table}
        for name, vendor in self.vendors.items():
            if vendor.default not in vendor.versions:
                raise ValueError(f"the default of {name}, {vendor.default}, is not in its versions")
            if unknown := set(vendor.implementations) - known:
                raise ValueError(f"{name} lists unknown implementations: {sorted(unknown)}")
            for pin in vendor.versions.values():
                if pin.toolchain and pin.toolchain not in self.toolchains:
                    raise ValueError(f"{name} names the unknown toolchain {pin.toolchain!r}")
        return self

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
                implementations=vendor.implementations,
                folder=paths.RECIPES / f"{name}-{version}",
                source_build=vendor.source_build,
            )
            for name, vendor in self.vendors.items()
            for version, pin in vendor.versions.items()
        ]

    def select(self, names: list[str]) -> list[Environment]:
        """Resolve names, keeping their order. No names means each vendor's default."""
        known = {name: env for env in self.environments() for name in env.names}
        for name in names:
            if name not in known:
                raise UsageError(f"unknown environment {name!r}; choose from {', '.join(known)}")
        return list({known[name].name: known[name] for name in names or self.vendors}.values())


def load_matrix(path: Path = paths.PACKAGE / "matrix.toml") -> Matrix:
    return _load(Matrix, path)


def load_suites() -> dict[str, Suite]:
    files = sorted((paths.PACKAGE / "suites").glob("*.toml"))
    return {path.stem: _load(Suite, path) for path in files}


_Model = TypeVar("_Model", bound=_Table)


def _load(model: type[_Model], path: Path) -> _Model:
    try:
        table: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return model.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "top level"
        raise UsageError(f"{path}: {where}: {first['msg']}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: {error}") from error
