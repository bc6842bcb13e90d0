"""Where a server's own choice of kernel differs between two versions."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.compare.sides import key_of
from narrowbench.reports.compare.verdicts import Judged
from narrowbench.reports.results.load import Results


@dataclass(frozen=True)
class DispatchChoice:
    backend: str | None  # As the server names it.
    kernels: tuple[str, ...]  # As the GPU's trace does. Other timers give none.


@dataclass(frozen=True)
class Switch:
    """A change in a server's choice of kernel. Each side holds only what the other lacks."""

    old: DispatchChoice
    new: DispatchChoice
    cells: list[Judged]


def is_default(row: Row) -> bool:
    return bool(row["impl"].endswith("/default"))


def switches(cells: list[Judged], results: Results) -> list[Switch]:
    choices: dict[tuple[str | None, ...], DispatchChoice] = {}
    # Few cells differ in their choice, and a large report has very many.
    choice_of, beyond = functools.cache(_choice), functools.cache(_beyond)
    for row in results.measurements:
        if row.impl.endswith("/default"):
            choice = choice_of(row.dispatched, tuple([kernel.name for kernel in row.kernels]))
            if choice.backend or choice.kernels:
                choices.setdefault(row.key[:-1], choice)
    found: dict[tuple[str, str, DispatchChoice, DispatchChoice], list[Judged]] = defaultdict(list)
    for cell in (cell for cell in cells if is_default(cell.new)):
        old, new = choices.get(key_of(cell.old)), choices.get(key_of(cell.new))
        if old and new and (was := beyond(old, new)) != (now := beyond(new, old)):
            found[cell.new["impl"], cell.new["op"], was, now].append(cell)
    return [Switch(old, new, own) for (_, _, old, new), own in found.items()]


def _choice(backend: str | None, kernels: tuple[str, ...]) -> DispatchChoice:
    families = dict.fromkeys(kernel_family(name) for name in kernels if name)
    return DispatchChoice(backend, tuple(families))


def kernel_family(name: str) -> str:
    """Give a kernel's name without its template arguments.

    Another tile size is not another kernel.
    """
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    family = re.split(r"[<(]", name, maxsplit=1)[0].strip()
    # Every CUTLASS kernel has one entry point, and is named by its first argument.
    inner = re.match(r"cutlass::\w+<([\w:]+)", name)
    return inner[1] if inner else family or name


def _beyond(choice: DispatchChoice, other: DispatchChoice) -> DispatchChoice:
    """Give what `choice` has and `other` lacks. What was not recorded on one side is no change."""
    backend = choice.backend if other.backend not in (None, choice.backend) else None
    kernels = (name for name in choice.kernels if other.kernels and name not in other.kernels)
    return DispatchChoice(backend, tuple(kernels))
