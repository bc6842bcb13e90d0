"""What is to be measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Case = dict[str, int | str]
Device = Literal["cuda", "cpu"]
# Only contenders are ranked. A yardstick does different work, and a ceiling gives the roofline.
Role = Literal["contender", "yardstick", "ceiling"]

DIMENSIONS = ("m", "n", "k")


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
    return "x".join(str(case[name]) for name in DIMENSIONS if name in case)


def variant_label(case: Case) -> str:
    return " ".join(f"{name}={case[name]}" for name in sorted(case) if name not in DIMENSIONS)


def case_label(case: Case) -> str:
    return f"{shape_label(case)} {variant_label(case)}".strip()
