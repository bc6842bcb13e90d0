"""The shapes that a server would compile one at a time, and that helpers compile ahead."""

from dataclasses import replace

from narrowbench.harness.records.advice_request import AdviceRequest
from narrowbench.harness.records.cells import Cell

# DeepGEMM compiles a kernel for each tile that it picks, in about 3 s. Its tiles have this many
# rows or a multiple, but for the smallest.
_ROWS, _FEW_ROWS = 64, (16, 32, 48)


def served_cells(question: AdviceRequest | None, cells: list[Cell]) -> list[Cell]:
    """Give the default's dense block-FP8 layers among these, at a server's other sizes of step."""
    if not (question and question.has_servers and question.traffic):
        return []
    sizes = [*_FEW_ROWS, *range(_ROWS, max(question.traffic.prefills) + 1, _ROWS)]
    ops = {x.op for x in question.layers if (x.kind, x.format) == ("dense", "fp8-block")}
    defaults = [replace(x, round=1) for x in cells if x.op in ops and x.impl.endswith("/default")]
    resized = (replace(cell, case={**cell.case, "m": size}) for size in sizes for cell in defaults)
    return list({cell.key: cell for cell in resized if cell not in defaults}.values())
