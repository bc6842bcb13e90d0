"""Every operation's description. Each module here that has a list `DESCRIPTIONS` adds its own."""

import functools
import importlib
import pkgutil

from narrowbench.harness.records.operations.description import Description
from narrowbench.harness.records.operations.servers import SERVER_OPERATIONS


@functools.cache
def descriptions() -> dict[str, Description]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {item.name: item for module in modules for item in getattr(module, "DESCRIPTIONS", [])}


@functools.cache
def describe(op: str) -> Description:
    """Give an operation's description, or a stand-in.

    Stored results may name an operation that this release lacks. They still get a report.
    """
    stand_in = Description(name=op, title=op, builder="", axes=("m", "n", "k"), rate="bytes")
    return (descriptions() | SERVER_OPERATIONS).get(op, stand_in)
