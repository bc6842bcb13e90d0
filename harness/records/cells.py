"""What is to be measured."""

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


@dataclass(frozen=True, kw_only=True)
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
    shape = "x".join(str(case[name]) for name in DIMENSIONS if name in case)
    return " ".join([shape, *(str(case[name]) for name in _LINE_FIELDS if name in case)])


def variant_label(case: Case) -> str:
    """What the lines of one table share."""
    shared = sorted(case.keys() - {*DIMENSIONS, *_LINE_FIELDS})
    return " ".join(f"{name}={case[name]}" for name in shared)


def case_label(case: Case) -> str:
    return f"{shape_label(case)} {variant_label(case)}".strip()
