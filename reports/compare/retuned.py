"""Cells in which one torch.compile chose different tiles on the two sides.

It tunes once for each cache, and for a kernel of a few µs its choice is largely chance. Every round
then has that choice, so the intervals show nothing of it.
"""

from collections.abc import Hashable
from typing import NamedTuple

from narrowbench.reports.compare.sides import Side, key_of
from narrowbench.reports.compare.verdicts import Judged, Verdict

_IMPLS = ("torch/compiled", "torchao/compiled")
_COMPILERS = ("torch", "triton")
_ON_TIME = (Verdict.SLOWER, Verdict.FASTER, Verdict.NO_DATA)
RETUNED = "torch.compile chose another tile for the same kernels"


class _Compiled(NamedTuple):
    source: Hashable  # The compiler, the library, and the names of the kernels that came out.
    tiles: Hashable


def excuse_retuned(cells: list[Judged], old: Side, new: Side) -> list[Judged]:
    """Withdraw the verdict on a time where torch.compile only chose other tiles.

    A change in the compiler or the library is still judged, since it may be the cause.
    """
    olds, news = _compiled(old), _compiled(new)

    def is_retuned(cell: Judged) -> bool:
        was, now = olds.get(key_of(cell.old)), news.get(key_of(cell.new))
        is_same_env = cell.old["env"] == cell.new["env"]
        return bool(is_same_env and was and now and was.source == now.source and was != now)

    return [
        cell._replace(verdict=Verdict.NO_DATA, reason=RETUNED, suspect=False)
        if cell.verdict in _ON_TIME and is_retuned(cell)
        else cell
        for cell in cells
    ]


def _compiled(side: Side) -> dict[Hashable, _Compiled]:
    packages = {process.process: process.packages for process in side.results.processes}
    return {
        row.key[:-1]: _Compiled(
            source=(
                tuple(packages.get(row.process or "", {}).get(name) for name in _COMPILERS),
                row.library,
                tuple(kernel.name for kernel in row.kernels),
            ),
            tiles=tuple(kernel.tiling for kernel in row.kernels),
        )
        for row in side.results.measurements
        if row.impl in _IMPLS and any(kernel.registers for kernel in row.kernels)
    }
