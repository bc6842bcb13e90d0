"""Read a shape as people write it: 64x7168x2048, or m=64,n=7168,k=2048."""

import re
from typing import Annotated

from pydantic import BeforeValidator

from narrowbench.harness.records.cases import SHORT_FORMS, Shape
from narrowbench.harness.records.operations.description import Description
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.size_limits import MAX_DIMENSION

_SIZE = r"[0-9]{1,20}"


def parse_shape(text: str, source: str = "--shape") -> Shape:
    pairs = _named(text) if "=" in text else _positional(text)
    if not pairs:
        raise UsageError(
            f"{source} {text!r} is not MxNxK, MxK or NAME=VALUE,..., such as 64x7168x2048 or "
            "m=64,n=7168,k=2048"
        )
    shape: Shape = {}
    for axis, size in pairs:
        if axis in shape:
            raise UsageError(f"{source} {text!r} gives {axis} twice")
        if not 0 < int(size) <= MAX_DIMENSION:
            raise UsageError(f"{source} {text!r}: each size must be from 1 to {MAX_DIMENSION}")
        shape[axis] = int(size)
    return shape


def axis_name(text: str) -> str:
    """Normalise an axis's name, so that Top-K and top_k are one."""
    return text.strip().lower().replace("-", "_")


def fits(shape: Shape, operation: Description) -> bool:
    return shape.keys() == set(operation.axes)


def _positional(text: str) -> list[tuple[str, str]]:
    sizes = re.split(r"\s*[xX\u00d7]\s*", text.strip())
    forms = [axes for axes in SHORT_FORMS if len(axes) == len(sizes)]
    is_valid = forms and all(re.fullmatch(_SIZE, size) for size in sizes)
    return list(zip(forms[0], sizes, strict=True)) if is_valid else []


def _named(text: str) -> list[tuple[str, str]]:
    parts = text.strip().removesuffix(",").split(",")
    found = [re.fullmatch(rf"\s*([\w-]+)\s*=\s*({_SIZE})\s*", part) for part in parts]
    return [(axis_name(pair[1]), pair[2]) for pair in found if pair] if all(found) else []


def _from_toml(value: object) -> object:
    try:
        return parse_shape(value, "the shape") if isinstance(value, str) else value
    except UsageError as error:
        raise ValueError(str(error)) from error


# In a TOML file: either kind of text, or a table of sizes.
WrittenShape = Annotated[Shape, BeforeValidator(_from_toml)]
