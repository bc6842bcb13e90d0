"""The matrix, the suites and the models, read from TOML."""

import functools
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    model_validator,
)

from harness.records.cells import Cell, Device
from harness.records.job import USER_PACKAGE, adapter_key
from matrix import paths
from matrix.errors import UsageError
from matrix.user_files import read_text

BUILT_IN = paths.PACKAGE / "matrix.toml"


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


# These pass through a shell in the image recipe.
_Word = Annotated[str, StringConstraints(pattern=r"^[\w.+-]+$")]
# A vendor and a version become a folder's name and an image's.
_Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+([._-][a-z0-9]+)*$", max_length=60)]
# An option, such as --index-url, would put a host or a token in the results.
_Requirement = Annotated[str, StringConstraints(pattern=r"^\w[^\n\r:@]*$")]


class SourceBuild(_Table):
    """Packages that have no wheel. They are built against the rest of the lock."""

    packages: list[_Word]
    variables: dict[_Word, _Word] = {}


class Pin(_Table):
    requires: list[_Requirement]
    toolchain: str | None = None


class Vendor(_Table):
    default: str
    libraries: list[str]
    implementations: list[str]
    versions: dict[_Name, Pin]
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
    matrix_file: Path | None = None  # The user's own, if the pin is from there.

    @property
    def name(self) -> str:
        return f"{self.vendor}-{self.version}{'+' * bool(self.label)}{self.label}"

    @property
    def names(self) -> list[str]:
        return [self.vendor, self.name] if self.is_default else [self.name]


class Matrix(_Table):
    harness_requires: list[str]
    toolchains: dict[str, list[_Requirement]]
    vendors: dict[_Name, Vendor]
    implementations: dict[str, dict[str, Implementation]]  # By operation, then by name.
    ceilings: list[Ceiling]
    _user_file: Path | None = PrivateAttr(None)
    _user_text: str | None = PrivateAttr(None)
    _built_in: frozenset[str] = PrivateAttr(frozenset())

    def extended_by(self, file: Path, text: str, built_in: frozenset[str]) -> Self:
        """The environments that are not `built_in` keep their locks beside the user's file."""
        self._user_file, self._user_text, self._built_in = file, text, built_in
        return self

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
        if self._user_file is None or env.name in self._built_in:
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
                libraries=vendor.libraries,
                implementations=self._matching(vendor.implementations),
                folder=paths.RECIPES / f"{name}-{version}",
                source_build=vendor.source_build,
            )
            for name, vendor in self.vendors.items()
            for version, pin in vendor.versions.items()
        ]
        return list(map(self._located, envs))

    def adapters(self, cells: Iterable[Cell]) -> dict[str, str]:
        return {
            adapter_key(cell.op, cell.impl): self.implementations[cell.op][cell.impl].adapter
            for cell in cells
        }

    def is_users(self, cell: Cell) -> bool:
        return self.implementations[cell.op][cell.impl].adapter.startswith(USER_PACKAGE)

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


def load_matrix(path: Path = BUILT_IN) -> Matrix:
    return _load(Matrix, path)


def load_suites() -> dict[str, Suite]:
    files = sorted((paths.PACKAGE / "suites").glob("*.toml"))
    return {path.stem: _load(Suite, path) for path in files}


@functools.cache
def load_models() -> Models:
    return _load(Models, paths.PACKAGE / "models.toml")


_Model = TypeVar("_Model", bound=_Table)


def _load(model: type[_Model], path: Path) -> _Model:
    return validate(model, parse_table(read_text(path), path), path)


def parse_table(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from error


def validate(model: type[_Model], table: dict[str, Any], path: Path) -> _Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "top level"
        cause = first["msg"]
        if first["type"] == "string_pattern_mismatch" and "requires" in first["loc"]:
            cause = "give a package and its version, with no URL or option"
        elif (
            first["loc"][2:3] == ("versions",)
            and len(first["loc"]) > 4
            and first["type"] == "missing"
        ):
            cause += '; a version needs quotes, as in [vendors.vllm.versions."0.34.0"]'
        raise UsageError(f"{path}: {where}: {cause}") from error
