"""Read the catalog's TOML files, and locate a mistake in one."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
)

from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text


class TomlTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _require_described(op: str) -> str:
    if op not in descriptions():
        raise ValueError(f"no description names the operation {op!r}")
    return op


OperationName = Annotated[str, AfterValidator(_require_described)]
_Model = TypeVar("_Model", bound=TomlTable)


def load_table(model: type[_Model], path: Path) -> _Model:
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
