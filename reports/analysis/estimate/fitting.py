"""Make a calibration for each GPU in some results."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.results import Gpu, Measurement, Run
from narrowbench.reports.analysis.advice.engines import EngineSpec
from narrowbench.reports.analysis.advice.server_results import launch_name
from narrowbench.reports.analysis.estimate import kernel_fits, server_fits
from narrowbench.reports.analysis.estimate.calibration import (
    Accuracy,
    Calibration,
    Ceilings,
    EngineFit,
    KernelFit,
    Miss,
    ServerFit,
)
from narrowbench.reports.analysis.estimate.kernel_fits import TimedCell
from narrowbench.reports.analysis.estimate.model import WholeModel
from narrowbench.reports.analysis.estimate.server import EstimatedServer
from narrowbench.reports.analysis.estimate.server_fits import MeasuredServer
from narrowbench.reports.results.load import Results

Kernels = dict[str, KernelFit]
_SHAPE = ("n", "k", "experts", "heads", "kv_heads", "head_dim")
_OF_THE_ENGINE = ("tokens_per_second", "cache_tokens")


@dataclass(frozen=True)
class Fitter:
    results: Results
    engines: Mapping[str, tuple[str, EngineSpec]]  # With its vendor, by environment.
    model_of: Callable[[Run], WholeModel]  # That a run's servers loaded.
    known: list[Calibration]  # For what the results lack.

    def calibrations(self) -> list[Calibration]:
        """Fit each GPU that has its ceilings."""
        gpus = {item.process: item.gpu for item in self.results.processes if item.gpu}
        rows, described = defaultdict(list), dict[str, Gpu]()
        for row in filter(kernel_fits.is_usable, self.results.measurements):
            if (gpu := gpus.get(row.process or "")) and gpu.memory_bytes:
                rows[described.setdefault(gpu.name, gpu).name].append(row)
        sources = [
            _Source(_bare(described[name], ceilings), own, self.engines)
            for name, own in sorted(rows.items())
            if (ceilings := kernel_fits.ceilings_of(own))
        ]
        fitters = [_GpuFitter(self, source, sources) for source in sources]
        return [fitter.calibration(fitters) for fitter in fitters]


def _bare(gpu: Gpu, ceilings: Ceilings) -> Calibration:
    return Calibration(
        gpu=gpu.name,
        capability=gpu.capability,
        memory_bytes=gpu.memory_bytes or 0,
        ceilings=ceilings,
        engines={},
    )


class _Source:
    """One GPU's rows, and each engine's cells among them."""

    def __init__(
        self,
        gpu: Calibration,
        rows: list[Measurement],
        engines: Mapping[str, tuple[str, EngineSpec]],
    ) -> None:
        self.gpu, self.rows = gpu, rows
        self.cells = {
            env: kernel_fits.cells_of(rows, env, engine, gpu.ceilings)
            for env, (_, engine) in engines.items()
        }


class _GpuFitter:
    def __init__(self, fitter: Fitter, source: _Source, sources: list[_Source]) -> None:
        self._fitter, self._source, self._gpu = fitter, source, source.gpu
        self._alike = [x for x in sources if x.gpu.capability == self._gpu.capability]
        self._known = sorted(fitter.known, key=self._distance)
        self._measured: dict[tuple[str, str | None], list[MeasuredServer]] = {}

    def calibration(self, peers: list["_GpuFitter"]) -> Calibration:
        """Make it. `peers` are all the GPUs of the results, and lend it their servers."""
        engines = {}
        for env, (vendor, _) in self._fitter.engines.items():
            served = (peer for peer in peers if peer.servers(env))
            if peer := min(served, key=lambda x: self._distance(x._gpu), default=None):
                server, accuracy = peer._server_fit(env, peers), peer._accuracy(env, peers)
            elif lender := self._lender(vendor):
                server, accuracy = lender[1].server, lender[1].accuracy
            else:
                continue
            engines[env] = EngineFit(
                vendor=vendor, kernels=self._kernels(env), server=server, accuracy=accuracy
            )
        return replace(self._gpu, engines=engines)

    def _distance(self, other: Calibration) -> tuple[bool, float]:
        unlike = other.capability != self._gpu.capability
        return unlike, abs(other.ceilings.gb_s - self._gpu.ceilings.gb_s)

    def _lender(self, vendor: str) -> tuple[Calibration, EngineFit] | None:
        fits = ((gpu, fit) for gpu in self._known for fit in gpu.engines.values())
        return next((pair for pair in fits if pair[1].vendor == vendor), None)

    def _kernels(self, env: str, without: WholeModel | None = None) -> Kernels:
        """Fit each kernel to all GPUs of this capability, and then to this GPU's own cells."""
        found: Kernels = {}
        lender = self._lender(self._fitter.engines[env][0])
        if lender and lender[0].capability == self._gpu.capability:
            for kernel, fit in lender[1].kernels.items():
                other = fit.borrowed_from or lender[0].gpu
                found[kernel] = replace(
                    fit, borrowed_from=None if other == self._gpu.gpu else other
                )
        for kernel in sorted({name for x in self._alike for name in x.cells[env]}):
            cells = {x.gpu.gpu: x.cells[env].get(kernel, []) for x in self._alike}
            others = {gpu: _of_others(own, without) for gpu, own in cells.items()}
            cells = others if any(others.values()) else cells
            pooled = [cell for own in cells.values() for cell in own]
            if len(pooled) > 1 or kernel in found:  # One time cannot show both costs.
                fit = kernel_fits.fit_kernel(kernel, pooled, found.get(kernel))
                if not (own := cells[self._gpu.gpu]):
                    fit = replace(fit, borrowed_from=max(cells, key=lambda gpu: len(cells[gpu])))
                elif own != pooled:
                    fit = kernel_fits.fit_kernel(kernel, own, fit)
                found[kernel] = fit
        return dict(sorted(found.items()))

    def servers(self, env: str, without: WholeModel | None = None) -> list[MeasuredServer]:
        """Give this GPU's default servers, with kernels that were fitted without a model's."""
        key = env, without.name if without else None
        if key not in self._measured:
            self._measured[key] = list(self._read_servers(env, without))
        return self._measured[key]

    def _read_servers(self, env: str, without: WholeModel | None) -> Iterator[MeasuredServer]:
        (vendor, engine), by_run = self._fitter.engines[env], defaultdict(list)
        for row in self._source.rows:
            if row.server and (row.env, row.impl) == (env, launch_name(vendor, {})):
                by_run[row.run].append(row)
        kernels = self._kernels(env, without) if by_run else {}
        fit = EngineFit(vendor=vendor, kernels=kernels, server=ServerFit(gpu=self._gpu.gpu))
        for name, rows in by_run.items():
            model = self._fitter.model_of(self._fitter.results.runs[name])
            estimate = EstimatedServer(model, self._gpu, fit, engine)
            if rows[0].server and not estimate.lacking():
                yield MeasuredServer(estimate, rows, rows[0].server)

    def _server_fit(
        self, env: str, peers: list["_GpuFitter"], without: WholeModel | None = None
    ) -> ServerFit:
        """Fit the steps of all servers, then this engine's on every GPU, and then those here."""
        lender = self._lender(self._fitter.engines[env][0])
        fit = lender[1].server if lender else ServerFit(gpu=self._gpu.gpu)
        fit = server_fits.fit_steps(_fitted_to(peers, self._fitter.engines, without), fit)
        for gpus in dict.fromkeys([tuple(peers), (self,)]):
            if servers := _fitted_to(gpus, [env], without):
                fit = server_fits.fit_engine(servers, fit)
        # On every GPU, or one that was measured on a busier host would look slower.
        return server_fits.fit_host(_fitted_to(peers, [env], without), fit)

    def _accuracy(self, env: str, peers: list["_GpuFitter"]) -> Accuracy | None:
        """Estimate each model from a fit without its servers, nor its shapes if others remain."""
        misses: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        models = {x.estimate.model.name: x.estimate.model for x in self.servers(env)}
        has_lender = bool(self._lender(self._fitter.engines[env][0]))
        for name, model in models.items():
            if not (has_lender or _fitted_to(peers, self._fitter.engines, model)):
                return None
            fit = self._server_fit(env, peers, model)
            # Another engine's servers say nothing of this one's graphs and reserve.
            knows_engine = has_lender or _fitted_to(peers, [env], model)
            for server in (x for x in self.servers(env, model) if x.estimate.model.name == name):
                limited = replace(fit, step_tokens=server.facts.step_tokens)
                for what, ratio in server.ratios(limited):
                    if knows_engine or what not in _OF_THE_ENGINE:
                        misses[what][name].append(abs(ratio - 1))
        found = {what: _miss(by_model) for what, by_model in misses.items()}
        names = ("decode", "prefill", *_OF_THE_ENGINE)
        return Accuracy(
            gpu=self._gpu.gpu, models=sorted(models), **{x: found.get(x) for x in names}
        )


def _miss(by_model: Mapping[str, list[float]]) -> Miss:
    """Sum up the misses. Each model counts once in the mean, however often it was measured."""
    return Miss(
        mean=statistics.mean(map(statistics.mean, by_model.values())),
        worst=max(map(max, by_model.values())),
        count=sum(map(len, by_model.values())),
        models=sorted(by_model),
    )


def _fitted_to(
    gpus: Iterable[_GpuFitter], envs: Collection[str], without: WholeModel | None
) -> list[MeasuredServer]:
    """Give these engines' servers on these GPUs, but for a model's."""
    servers = (x for gpu in gpus for env in envs for x in gpu.servers(env, without))
    return [x for x in servers if not (without and x.estimate.model.name == without.name)]


def _of_others(cells: list[TimedCell], model: WholeModel | None) -> list[TimedCell]:
    """Leave out the cells that have the shape of one of this model's layers."""
    shapes = {_shape(layer.case) for layer in (*model.layers, *model.attention)} if model else ()
    return [cell for cell in cells if _shape(cell.case) not in shapes]


def _shape(case: Case) -> tuple[int | str | None, ...]:
    return tuple(map(case.get, _SHAPE))
