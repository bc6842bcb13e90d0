"""Roughly how long cells take. The figures are means from an H100 with 16 cores."""

from collections.abc import Iterable
from typing import NamedTuple

from narrowbench.harness.records.advice_request import AdviceRequest
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.operations.servers import SERVING, STEP
from narrowbench.reports.analysis.advice.server_results import server_cells, traced_steps

START_S = 30.0  # For an engine's imports, and for the report.
# In its first round, which has the probes, and in a later one.
_LAYER_S, _OTHER_S = (0.85, 0.3), (0.15, 0.1)
# Of a core, for a cell whose kernel is not in the JIT cache.
_LAYER_COMPILE_S, _OTHER_COMPILE_S = 30.0, 8.0
_SERVER_S = {SERVING: 30.0, STEP: 3.0}  # A load's has its share of the server's start.
_SERVER_COMPILE_S = 90.0
# The search usually starts the default and two others, and --verify repeats two of them.
_SEARCHED, _VERIFIED = 3, 2


class ServerTime(NamedTuple):
    measuring_s: float
    compiling_s: float = 0


def _is_layer(cell: Cell) -> bool:
    """Tell whether an engine builds a whole layer for the cell: experts, or attention."""
    return describe(cell.op).keeps_weights or "context" in cell.case


def measuring_s(cell: Cell) -> float:
    if cell.is_server:
        return _SERVER_S[cell.op]
    first, later = _LAYER_S if _is_layer(cell) else _OTHER_S
    return first if cell.round == 1 else later


def compiling_s(cells: Iterable[Cell], cores: int) -> float:
    each = (_LAYER_COMPILE_S if _is_layer(c) else _OTHER_COMPILE_S for c in cells)
    return sum(each) / max(1, cores)


def server_time(cells: list[Cell], *, compiles: bool = False) -> ServerTime:
    """Give the time of the start that measures these cells."""
    return ServerTime(sum(map(measuring_s, cells)), _SERVER_COMPILE_S * compiles)


def usual_servers(
    question: AdviceRequest, engines: int, *, verifies: bool, compiles: bool
) -> list[ServerTime]:
    """Give the time of each server's start that advice usually needs, in their order."""
    assert question.traffic is not None
    traffic = question.traffic
    search = server_time(server_cells(traffic, traced_steps(traffic), "", "", 1), compiles=compiles)
    repeat = server_time(server_cells(traffic, [], "", "", 1))
    repeats = _VERIFIED * question.rounds if verifies else 0
    return [search] * _SEARCHED * engines + [repeat] * repeats * engines


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return "a minute or less" if minutes < 1 else "about a minute"
    return f"about {minutes} minutes" if minutes < 120 else f"about {minutes / 60:.0f} hours"
