"""Choose the implementations that speedups are measured against."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from narrowbench.harness.records.cells import Cell
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.results.errors import ReportError

# Two baselines by default, as in vLLM's comparison. In each list the first that ran is taken.
_DEFAULTS = [
    ["vllm/deepgemm", "*/deepgemm", "torch/cublas", "torch/compiled", "*"],
    ["vllm/triton", "sglang/triton"],
]


def _names(baseline: str, impl: str, env: str) -> bool:
    """Match IMPL, IMPL@VENDOR or IMPL@VENDOR-VERSION."""
    wanted_impl, _, wanted_env = baseline.partition("@")
    in_env = not wanted_env or env == wanted_env or env.startswith(f"{wanted_env}-")
    return in_env and fnmatchcase(impl, wanted_impl)


def require_baselines(baselines: list[str], cells: Sequence[Cell]) -> None:
    if not baselines:
        return
    known = {(cell.impl, cell.env) for cell in cells if cell.role != "ceiling"}
    for baseline in baselines:
        if not any(_names(baseline, impl, env) for impl, env in known):
            choices = ", ".join(sorted({impl for impl, _ in known}))
            raise ReportError(f"--baseline {baseline!r} matches none of {choices}")


def choose_baselines(section: Section, requested: list[str]) -> list[str]:
    """Give the baselines' columns. One that was asked for is kept even if it has no time here."""
    cells = section.cells
    if not requested:
        cells = cells[(cells["status"] == "ok") & cells["column"].isin(section.choices)]
    candidates = cells[["column", "impl", "env"]].drop_duplicates().to_numpy().tolist()
    chosen = []
    for preferences in [[name] for name in requested] or _DEFAULTS:
        matches = [
            column
            for name in preferences
            for column, impl, env in candidates
            if _names(name, impl, env)
        ]
        chosen += matches[:1]
    return list(dict.fromkeys(chosen))
