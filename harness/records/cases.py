"""A case is a shape and the values of an operation's fields. This takes one apart, and names it."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from narrowbench.harness.records.operations import describe

Case = dict[str, int | str]
Shape = dict[str, int]  # A size for each axis.

# Shapes with these axes are written without their names, as MxNxK and MxK.
SHORT_FORMS = (("m", "n", "k"), ("m", "k"))
# Like the sizes, these set the lines of one table apart.
_LINE_FIELDS = ("mode", "tensor")


@dataclass(frozen=True, slots=True)
class Parts:
    sizes: Mapping[str, int | str]  # In the order of the operation's axes.
    mode: str | None
    fields: tuple[tuple[str, int | str], ...]  # What the lines of one table share.
    shape: str  # The name of its line.
    variant: str  # The name of its table.
    label: str  # Both.


def parts_of(op: str, case: Case) -> Parts:
    return _parts(op, tuple(case), tuple(case.values()))


def shape_text(sizes: Mapping[str, int | str]) -> str:
    """Write a shape as --shape takes it."""
    if tuple(sizes) in SHORT_FORMS:
        return "x".join(map(str, sizes.values()))
    return ",".join(f"{axis}={size}" for axis, size in sizes.items())


def shape_form(axes: Iterable[str]) -> str:
    """Write the form of a shape with these axes, such as MxNxK."""
    return shape_text({axis: axis.upper() for axis in axes})


def fields_text(fields: Iterable[tuple[str, int | str]]) -> list[str]:
    return [f"{name}={value}" for name, value in fields]


@functools.lru_cache(maxsize=1 << 16)
def _parts(op: str, names: tuple[str, ...], values: tuple[int | str, ...]) -> Parts:
    rest = dict(zip(names, values, strict=True))
    sizes = {axis: rest.pop(axis) for axis in describe(op).axes if axis in rest}
    line = {name: str(rest.pop(name)) for name in _LINE_FIELDS if name in rest}
    fields = tuple(sorted(rest.items()))
    shape, variant = " ".join([shape_text(sizes), *line.values()]), " ".join(fields_text(fields))
    return Parts(sizes, line.get("mode"), fields, shape, variant, f"{shape} {variant}".strip())


def format_of(case: Case) -> str | None:
    """Give the number format of a case's weights or cache, if its operation has a choice."""
    return next((str(case[name]) for name in ("format", "kv_format") if name in case), None)
