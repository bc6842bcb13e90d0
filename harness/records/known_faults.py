"""The vendors' faults that a script has shown. Their rows are `wrong`, but fail no run.

Unlike a caveat, such a fault would hurt a server's user, so its kernel gets no time.
"""

from dataclasses import dataclass

from narrowbench.harness.records.cases import Case


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    op: str
    impl: str
    libraries: tuple[str, ...]  # With the releases in which it was seen. In any other, it is news.
    field: str  # It shows only in a case that has this field.
    code: str  # Of the reason that it gives.
    fault: str  # Follows "it" in a sentence.
    script: str


KNOWN_FAULTS = (
    KnownFault(
        op="attention",
        impl="sglang/triton",
        libraries=("sglang 0.5.23",),
        field="window",
        code="over-limit",
        fault="sees one token too few of a window in decode",
        script="short_window.py",
    ),
)


def known_fault(
    op: str, impl: str, library: str | None, case: Case, code: str
) -> KnownFault | None:
    """Find the known fault that explains a wrong result with this reason's code."""
    found = (
        known
        for known in KNOWN_FAULTS
        if (op, impl, code) == (known.op, known.impl, known.code)
        and library in known.libraries
        and case.get(known.field)
    )
    return next(found, None)
