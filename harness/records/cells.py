"""What is to be measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from narrowbench.harness.records.cases import Case, Parts, fields_text, parts_of
from narrowbench.harness.records.operations.servers import SERVER_OPERATIONS
from narrowbench.harness.records.reasons import Reason, ReasonError

Device = Literal["cuda", "cpu"]
# Only contenders are ranked. A yardstick does different work, and a ceiling gives the roofline.
Role = Literal["contender", "yardstick", "ceiling"]


class UnsupportedError(ReasonError):
    """This case cannot be done by this implementation, or on this device. That is not a failure."""

    plain_code = "unsupported"


class UnmetNeedError(UnsupportedError):
    """The kernel exists, but needs another case or another GPU."""


class NotAMultipleError(UnmetNeedError):
    def __init__(self, axis: str, multiple: int, size: int) -> None:
        super().__init__(
            Reason.of("not-a-multiple", axis=axis.upper(), needed=multiple, found=size)
        )
        self.axis, self.multiple = axis, multiple


def require_multiples(case: Case, multiples: Mapping[str, int]) -> None:
    for name, multiple in multiples.items():
        if int(case[name]) % multiple:
            raise NotAMultipleError(name, multiple, int(case[name]))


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
    def parts(self) -> Parts:
        return parts_of(self.op, self.case)

    @property
    def is_server(self) -> bool:
        """Tell whether it is measured on a whole server. `impl` then names that server's flags."""
        return self.op in SERVER_OPERATIONS

    @property
    def variant_key(self) -> str:
        """Give a key that cells share if they differ only in their sizes and values.

        Such cells have the same probes.
        """
        fields = [field for field in self.parts.fields if field[0] != "inputs"]
        return " ".join([self.op, self.impl, self.parts.mode or "", *fields_text(fields)])

    @property
    def key(self) -> tuple[str, str, str, str, str, int]:
        return self.env, self.suite, self.op, self.parts.label, self.impl, self.round
