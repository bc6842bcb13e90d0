"""What is to be measured."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Case = dict[str, int | str]
Device = Literal["cuda", "cpu"]
# Only contenders are ranked. A yardstick does different work, and a ceiling gives the roofline.
Role = Literal["contender", "yardstick", "ceiling"]

DIMENSIONS = ("m", "n", "k")
_LINE_FIELDS = ("mode", "tensor")


class UnsupportedError(Exception):
    """This case cannot be done by this implementation, or on this device. That is not a failure."""


def require_multiples(case: Case, multiples: Mapping[str, int]) -> None:
    for name, multiple in multiples.items():
        if int(case[name]) % multiple:
            raise UnsupportedError(
                f"needs {name.upper()} to be a multiple of {multiple}; it is {case[name]}"
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class Cell:
    """One implementation on one case, in one environment."""

    env: str
    suite: str
    op: str
    case: Case
    impl: str
    role: Role = "contender"
    round: int = 1

    @property
    def key(self) -> tuple[str, str, str, str, str, int]:
        return self.env, self.suite, self.op, case_label(self.case), self.impl, self.round


def shape_label(case: Case) -> str:
    """What sets one line of a table apart from the next."""
    return labels(case)[1]


def variant_label(case: Case) -> str:
    """What the lines of one table share."""
    return labels(case)[2]


def case_label(case: Case) -> str:
    return labels(case)[0]


def labels(case: Case) -> tuple[str, str, str]:
    """Of the case, its shape and its variant."""
    return _labels(tuple(case.items()))


@functools.lru_cache(maxsize=1 << 16)
def _labels(items: tuple[tuple[str, int | str], ...]) -> tuple[str, str, str]:
    case = dict(items)
    sizes = "x".join(str(case[name]) for name in DIMENSIONS if name in case)
    shape = " ".join([sizes, *(str(case[name]) for name in _LINE_FIELDS if name in case)])
    shared = sorted(case.keys() - {*DIMENSIONS, *_LINE_FIELDS})
    variant = " ".join(f"{name}={case[name]}" for name in shared)
    return f"{shape} {variant}".strip(), shape, variant
