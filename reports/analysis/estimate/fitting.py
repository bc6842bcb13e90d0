"""Make a calibration for each GPU in some results."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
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
        """Fit each GPU that has its ceilings. Those with servers come first, and lend to others."""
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
        found: list[Calibration] = []
        for source in sorted(sources, key=lambda x: not any(row.is_server for row in x.rows)):
            alike = [x for x in sources if x.gpu.capability == source.gpu.capability]
            found.append(_GpuFitter(self, source, alike, [*found, *self.known]).calibration())
        return sorted(found, key=lambda item: item.gpu)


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
    def __init__(
        self, fitter: Fitter, source: _Source, alike: list[_Source], known: list[Calibration]
    ) -> None:
        self._fitter, self._source, self._alike, self._gpu = fitter, source, alike, source.gpu
        # The most similar GPU first.
        self._known = sorted(
            known,
            key=lambda x: (
                x.capability != self._gpu.capability,
                abs(x.ceilings.gb_s - self._gpu.ceilings.gb_s),
            ),
        )

    def calibration(self) -> Calibration:
        kernels = {env: self._kernels(env) for env in self._fitter.engines}
        servers = {env: list(self._servers(env, own)) for env, own in kernels.items()}
        engines = {}
        for env, (vendor, _) in self._fitter.engines.items():
            if servers[env]:
                server, accuracy = self._server_fit(env, servers), self._accuracy(env, servers)
            elif lender := self._lender(vendor):
                server, accuracy = lender[1].server, lender[1].accuracy
            else:
                continue
            engines[env] = EngineFit(
                vendor=vendor, kernels=kernels[env], server=server, accuracy=accuracy
            )
        return replace(self._gpu, engines=engines)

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

    def _servers(self, env: str, kernels: Kernels) -> Iterator[MeasuredServer]:
        (vendor, engine), by_run = self._fitter.engines[env], defaultdict(list)
        for row in self._source.rows:
            if row.server and (row.env, row.impl) == (env, launch_name(vendor, {})):
                by_run[row.run].append(row)
        fit = EngineFit(vendor=vendor, kernels=kernels, server=ServerFit(gpu=self._gpu.gpu))
        for name, rows in by_run.items():
            model = self._fitter.model_of(self._fitter.results.runs[name])
            estimate = EstimatedServer(model, self._gpu, fit, engine)
            if rows[0].server and not estimate.lacking():
                yield MeasuredServer(estimate, rows, rows[0].server)

    def _server_fit(self, env: str, servers: dict[str, list[MeasuredServer]]) -> ServerFit:
        """Fit the steps of all engines' servers, and then this engine's own."""
        lender = self._lender(self._fitter.engines[env][0])
        prior = lender[1].server if lender else ServerFit(gpu=self._gpu.gpu)
        fit = server_fits.fit_steps([x for own in servers.values() for x in own], prior)
        return server_fits.fit_engine(servers[env], fit) if servers[env] else fit

    def _accuracy(self, env: str, servers: dict[str, list[MeasuredServer]]) -> Accuracy | None:
        """Estimate each model from a fit without its servers, nor its shapes if others remain."""
        misses: dict[str, list[float]] = defaultdict(list)
        models = {server.estimate.model.name: server.estimate.model for server in servers[env]}
        for name, model in models.items():
            again = {x: list(self._servers(x, self._kernels(x, model))) for x in servers}
            others = {
                x: [y for y in own if y.estimate.model.name != name] for x, own in again.items()
            }
            has_lender = bool(self._lender(self._fitter.engines[env][0]))
            if not (has_lender or any(others.values())):
                return None
            fit = self._server_fit(env, others)
            for server in (x for x in again[env] if x.estimate.model.name == name):
                limited = replace(fit, step_tokens=server.facts.step_tokens)
                for what, ratio in server.ratios(limited):
                    # Another engine's servers say nothing of this one's graphs and reserve.
                    if has_lender or others[env] or what not in _OF_THE_ENGINE:
                        misses[what].append(abs(ratio - 1))
        found = {
            what: Miss(mean=statistics.mean(own), worst=max(own), count=len(own))
            for what, own in misses.items()
        }
        names = ("decode", "prefill", *_OF_THE_ENGINE)
        return Accuracy(
            gpu=self._gpu.gpu, models=sorted(models), **{x: found.get(x) for x in names}
        )


def _of_others(cells: list[TimedCell], model: WholeModel | None) -> list[TimedCell]:
    """Leave out the cells that have the shape of one of this model's layers."""
    shapes = {_shape(layer.case) for layer in (*model.layers, *model.attention)} if model else ()
    return [cell for cell in cells if _shape(cell.case) not in shapes]


def _shape(case: Case) -> tuple[int | str | None, ...]:
    return tuple(map(case.get, _SHAPE))
