"""Fit each kernel's fixed cost and its shares of the roofline to checked lone layers."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.results import METHODS, Measurement
from narrowbench.reports.analysis.advice.engines import EngineSpec
from narrowbench.reports.analysis.estimate import work
from narrowbench.reports.analysis.estimate.calibration import Ceilings, KernelFit
from narrowbench.reports.analysis.total_error import total_error

# An operation's kind of work, and its format unless a case states that.
_OPERATIONS = {
    "bf16-gemm": (work.DENSE, "bf16"),
    "fp8-linear": (work.DENSE, "fp8-block"),
    "w8a8-gemm": (work.DENSE, ""),
    "w8a16-gemm": (work.DENSE, ""),
    "int4-gemm": (work.DENSE, "int4"),
    "nvfp4-gemm": (work.DENSE, "nvfp4"),
    "nvfp4-w4a16-gemm": (work.DENSE, "nvfp4"),
    "moe": (work.EXPERTS, ""),
    "bf16-moe": (work.EXPERTS, "bf16"),
    "attention": ("", ""),
}
# A case counts only with these values, if it has such a field.
_USUAL = {"routing": "uniform", "ep_size": 1, "lengths": "equal", "inputs": "gaussian"}
_SIZES = ("n", "k", "experts", "head_dim", "context")
_CEILINGS = {"copy": "gb_s", "bf16-gemm": "bf16_tflops", "fp8-unscaled-gemm": "fp8_tflops"}
# Each parameter's usual value and its bounds. The usual one decides what few cells leave open.
_PARAMETERS = {
    "fixed_us": (8, 0.1, 1000),
    "memory_share": (0.9, 0.01, 1.15),
    "math_share": (0.7, 0.001, 4),
    "idle_rows": (16, 0.1, 2000),
    "overlap": (2, 1, 8),
}
# Doubling a parameter costs the fit as much as missing one cell by about 3%.
_PULL, _OUTLIER = 0.04, 0.1


@dataclass(frozen=True)
class TimedCell:
    case: Case
    time_us: float
    host_us: float
    error: float | None
    ceilings: Ceilings


def is_usable(row: Measurement) -> bool:
    method = METHODS["cuda"]
    has_method = (row.timer, row.cache, row.power) == (method.timer, method.cache, method.power)
    is_usual = all(row.case.get(name, value) == value for name, value in _USUAL.items())
    return bool(row.status == "ok" and row.samples_us and has_method and is_usual)


def ceilings_of(rows: Iterable[Measurement]) -> Ceilings | None:
    rates = defaultdict(list)
    for row in rows:
        if row.role == "ceiling" and row.op in _CEILINGS:
            amount = (row.bytes_moved or 0) / 1e3 if row.op == "copy" else (row.flops or 0) / 1e6
            rates[_CEILINGS[row.op]].append(amount / statistics.median(row.samples_us))
    found = {name: statistics.median(own) for name, own in rates.items() if min(own) > 0}
    if not found.keys() >= {"gb_s", "bf16_tflops"}:
        return None
    return Ceilings(**{"fp8_tflops": found["bf16_tflops"]} | found)


def cells_of(
    rows: list[Measurement], env: str, engine: EngineSpec, ceilings: Ceilings
) -> dict[str, list[TimedCell]]:
    """Give, by kernel, the cells of the implementation that an engine's server runs by default."""
    defaults = [pair for flag in engine.flags for pair in flag.default.impls.items()]
    stand_ins = [(op, impl) for op, impls in engine.stand_ins.items() for impl in impls]
    ranks = {pair: rank for rank, pair in enumerate([*defaults, *stand_ins])}
    found: dict[str, dict[int, dict[str, list[Measurement]]]] = defaultdict(dict)
    for row in rows:
        # cuBLAS is the same in every environment, and a run times it in only one.
        is_own = (row.env == env or row.op == "bf16-gemm") and not row.unranked
        rank = ranks.get((row.op, row.impl)) if is_own and row.op in _OPERATIONS else None
        if rank is not None and (kernel := _kernel(row)):
            found[kernel].setdefault(rank, defaultdict(list))[row.parts.label].append(row)
    # A whole block FP8 layer is checked on inputs that its format holds exactly.
    block = [row for row in rows if row.op == "fp8-gemm" and row.format_error]
    errors = {work.kernel_name("fp8-block", work.DENSE): block}
    return {
        kernel: [
            _cell(own, errors.get(kernel, own), ceilings) for own in ranked[min(ranked)].values()
        ]
        for kernel, ranked in sorted(found.items())
    }


def _kernel(row: Measurement) -> str | None:
    kind, format = _OPERATIONS[row.op]
    if kind:
        return work.kernel_name(format or str(row.case["format"]), kind)
    if row.case["q"] != 1 and row.case.get("latent"):  # A server expands its keys instead.
        return None
    return work.kernel_name(str(row.case["kv_format"]), work.attention_kind(row.case))


def _cell(rounds: list[Measurement], checked: list[Measurement], ceilings: Ceilings) -> TimedCell:
    return TimedCell(
        rounds[0].case,
        statistics.median(statistics.median(row.samples_us) for row in rounds),
        statistics.median(row.host_us or 0 for row in rounds),
        next((total_error(row.format_error, row.kernel_error) for row in checked), None),
        ceilings,
    )


def fit_kernel(kernel: str, cells: list[TimedCell], prior: KernelFit | None = None) -> KernelFit:
    """Fit a kernel to its cells. What they leave open stays as in `prior`."""
    works = work.Work(*np.array([work.work_of(kernel, cell.case) for cell in cells], float).T)
    rates = np.array([(x.ceilings.gb_s, x.ceilings.tflops_for(kernel)) for x in cells]).T
    measured = np.log([cell.time_us for cell in cells])
    usual, least, most = np.log(list(_PARAMETERS.values())).T
    if prior:
        usual = np.clip(np.log([getattr(prior, name) for name in _PARAMETERS]), least, most)

    def fit(logs: Any) -> KernelFit:
        values: dict[str, Any] = dict(zip(_PARAMETERS, np.exp(logs).tolist(), strict=True))
        return KernelFit(**values)

    def misses(logs: Any) -> Any:
        return np.append(
            np.log(fit(logs).time_us(works, *rates)) - measured, _PULL * (logs - usual)
        )

    best = least_squares(misses, usual, bounds=(least, most), loss="soft_l1", f_scale=_OUTLIER)
    errors = [cell.error for cell in cells if cell.error is not None]
    sizes = {x: [int(cell.case[x]) for cell in cells] for x in _SIZES if x in cells[0].case}
    for axis, own in sizes.items():
        own.extend(prior.sizes.get(axis, ()) if prior else ())
    return replace(
        fit(best.x),
        host_us=statistics.median(cell.host_us for cell in cells),
        error=statistics.median(errors) if errors else prior.error if prior else None,
        sizes={axis: (min(own), max(own)) for axis, own in sizes.items()},
    )
