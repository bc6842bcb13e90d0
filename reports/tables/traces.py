"""What the traces of two rivals on one shape show, in words."""

import re

from narrowbench.harness.records.results import Activity
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.compare.dispatch import kernel_family
from narrowbench.reports.tables import figures

_LONGEST_NAME, _MOST_ARGUMENTS = 60, 4
_RESOURCES = {
    "registers": "registers a thread",
    "local_bytes": "bytes of spills and stack a thread",
    "shared_bytes": "bytes of shared memory",
    "threads": "threads a block",
}


def contrast(slow: Row, fast: Row) -> str:
    """Say how the longest kernels of two rows differ. Only the trace timer stores any."""
    if not all(row["trace"] and row["trace"][0].name for row in (slow, fast)):
        return "No trace was stored."
    own, other = (max(row["trace"], key=_duration) for row in (slow, fast))
    if kernel_family(own.name) != kernel_family(other.name):
        said = (
            f"Its longest kernel is {_name(own)}, at {figures.figure(_duration(own))} µs; the "
            f"rival's is {_name(other)}, at {figures.figure(_duration(other))}."
        )
    else:
        said = f"Both spend most in {_name(own)}{_arguments(own.name, other.name)}."
    if (counts := [len(row["trace"]) for row in (slow, fast)])[0] != counts[1]:
        said += f" Launches in a call: {counts[0]} against {counts[1]}."
    return f"{said} {_resources(own, other)}".strip()


def resources(kernel: Activity) -> str:
    found = ((getattr(kernel, name), unit) for name, unit in _RESOURCES.items())
    return ", ".join(f"{value} {unit}" for value, unit in found if value is not None)


def _duration(kernel: Activity) -> float:
    return kernel.end_us - kernel.start_us


def _name(kernel: Activity) -> str:
    family = kernel_family(kernel.name)
    return family if len(family) <= _LONGEST_NAME else f"{family[:_LONGEST_NAME]}…"


def _arguments(own: str, other: str) -> str:
    # A long name is stored cut, so its last piece may not be whole.
    pieces = (re.split(r"[<>,] *", name)[1:-1] for name in (own, other))
    differing = [pair for pair in zip(*pieces, strict=False) if pair[0] != pair[1]]
    if not differing:
        return ""
    first, second = (
        figures.some(list(side), _MOST_ARGUMENTS) for side in zip(*differing, strict=True)
    )
    return f", but its template arguments are {first} where the rival's are {second}"


def _resources(own: Activity, other: Activity) -> str:
    if own.registers is None:
        return "The run stored no register counts."
    if resources(own) == resources(other):
        return f"Both take {resources(own)}."
    return f"It takes {resources(own)}; the rival takes {resources(other) or 'what is not known'}."
