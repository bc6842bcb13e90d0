"""The shapes that a server would compile one at a time, and that helpers compile ahead."""

from dataclasses import replace

from narrowbench.harness.records.advice_request import AdviceRequest, AskedLayer
from narrowbench.harness.records.cells import Cell


def served_cells(question: AdviceRequest | None, cells: list[Cell]) -> list[Cell]:
    """Give the default's layers among these at a server's other sizes of step, if those compile."""
    if not (question and question.has_servers and question.traffic):
        return []
    defaults = [replace(x, round=1) for x in cells if x.impl.endswith("/default")]
    resized = [
        replace(cell, case={**cell.case, "m": size})
        for cell in defaults
        for layer in question.layers
        if cell.op == layer.op and layer.case.items() <= cell.case.items()
        for size in _sizes(layer, cell.impl, max(question.traffic.prefills))
    ]
    resized.sort(key=lambda cell: cell.case["m"])
    return list({cell.key: cell for cell in resized if cell not in defaults}.values())


def _sizes(layer: AskedLayer, impl: str, most: int) -> list[int]:
    """Give a number of tokens for each kernel that this layer compiles, up to the most."""
    if (layer.kind, layer.format) == ("dense", "fp8-block"):
        # DeepGEMM compiles for each tile that it picks, in about 3 s. Most have 64 rows or more.
        return [16, 32, 48, *range(64, most + 1, 64)]
    if (layer.kind, layer.format, impl) == ("moe", "mxfp4", "vllm/default"):
        # The routing compiles for each multiple of 32, and again for sizes that 16 does not divide.
        return [size for end in range(32, most + 1, 32) for size in (end - 1, end)]
    return []
