"""The cases at which an implementation is probed, before they are fitted to its needs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.operations import describe

# A kernel that takes any M may still have another path for those that are no multiple of 4.
_ROWS_SHORT = 4
_WHOLE_TILE = 64


def probe_cells(cell: Cell) -> dict[str, Cell]:
    """Give the cell at each probe's shape, by the probe's name.

    The probes of values are tried on the first that the kernel takes.
    """
    operation = describe(cell.op)
    shapes = operation.probe_shapes or {"small": {}, "one-row": {operation.axes[0]: 1}}
    return {name: _resized(cell, shape) for name, shape in shapes.items()}


def with_other_values(cell: Cell, names: Collection[str]) -> Iterator[tuple[str, Cell]]:
    """Give the cell with other legal values of these fields, each with its probe's name."""
    for name, values in describe(cell.op).probed_values.items():
        for value in (value for value in values if name in names and value != cell.case[name]):
            yield f"other-{name.replace('_', '-')}", replace(cell, case={**cell.case, name: value})


def with_partial_tile(cell: Cell) -> Cell | None:
    """Give the cell with a few rows fewer, or None if it is ragged already.

    That is likely to select the same kernel.
    """
    axis = describe(cell.op).axes[0]
    rows = int(cell.case[axis])
    return None if rows % _WHOLE_TILE else _resized(cell, {axis: rows - _ROWS_SHORT})


def _resized(cell: Cell, sizes: Mapping[str, int]) -> Cell:
    """Give the cell at these sizes.

    A user's tensor has one size only, so the values are generated.
    """
    case = {name: value for name, value in cell.case.items() if name != "tensor"}
    if "inputs" in case:
        case["inputs"] = describe(cell.op).fields["inputs"][0]
    return replace(cell, case={**case, **sizes})
