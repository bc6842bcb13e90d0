"""Fit the rest of a step to whole servers, and measure how far the estimates miss."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from narrowbench.harness.records.operations.servers import SERVING, STEP
from narrowbench.harness.records.results import Measurement
from narrowbench.harness.records.servers import ServerFacts
from narrowbench.reports.analysis.advice.step_parts import device_us, waits_for_host
from narrowbench.reports.analysis.estimate.calibration import ServerFit
from narrowbench.reports.analysis.estimate.server import EstimatedServer

# Each parameter, with a change of it that costs the fit as much as missing one step by 3%.
_PARAMETERS = {"block_us": 5, "slowdown": 0.05}
_LEAST, _PULL = (0, 1), 0.03
# A format gets its own host time only at this many times the usual, since models differ anyway.
_FORMAT_HOST = 1.5


@dataclass(frozen=True)
class MeasuredServer:
    """A default server's rows, and an estimate of it whose `ServerFit` is still to be fitted."""

    estimate: EstimatedServer
    rows: list[Measurement]
    facts: ServerFacts

    @property
    def steps(self) -> list[Measurement]:
        return [row for row in self.rows if row.op == STEP and row.kernels]

    def under(self, fit: ServerFit) -> EstimatedServer:
        return replace(self.estimate, fit=replace(self.estimate.fit, server=fit))

    def ratios(self, fit: ServerFit) -> Iterator[tuple[str, float]]:
        """Give each estimate over its measurement, under its name in `Accuracy`."""
        estimate = self.under(fit)
        for row in self.steps:
            phase = "decode" if row.case["q"] == 1 else "prefill"
            yield phase, _step_us(estimate, row) / device_us(row)
        # A load with a note never settled, so it has no rate to miss.
        for row in (row for row in self.rows if row.op == SERVING and not row.notes):
            rate = estimate.tokens_per_second(*map(int, row.parts.sizes.values()))
            yield "tokens_per_second", rate * statistics.median(row.samples_us) / 1e6
        yield "cache_tokens", estimate.cache_tokens / self.facts.cache_tokens


def fit_steps(servers: list[MeasuredServer], prior: ServerFit) -> ServerFit:
    """Fit the device's time beside the lone layers'. What the steps leave open stays as it is."""
    usual, scales = np.array([(getattr(prior, x), scale) for x, scale in _PARAMETERS.items()]).T

    def fit(values: Any) -> ServerFit:
        return replace(prior, **dict(zip(_PARAMETERS, values.tolist(), strict=True)))

    def misses(values: Any) -> Any:
        ratios = [
            _step_us(server.under(replace(fit(values), step_tokens=server.facts.step_tokens)), row)
            / device_us(row)
            for server in servers
            for row in server.steps
        ]
        return np.append(np.log(ratios), _PULL * (values - usual) / scales)

    return fit(least_squares(misses, usual, bounds=(_LEAST, np.inf), x_scale=scales).x)


def fit_engine(servers: list[MeasuredServer], prior: ServerFit) -> ServerFit:
    """Fit one engine's own servers: their steps, their limits and their reserve."""
    fit = replace(
        fit_steps(servers, prior),
        gpu=servers[0].estimate.gpu.gpu,
        # Some models get larger graphs, by the engine's own rules.
        captured_tokens=min(server.facts.captured_tokens for server in servers),
        step_tokens=min(server.facts.step_tokens for server in servers),
        reserve_bytes=0,
    )
    reserve = statistics.median_low(_reserve_bytes(server, fit) for server in servers)
    return replace(fit, reserve_bytes=max(0, round(reserve)))


def fit_host(servers: list[MeasuredServer], prior: ServerFit) -> ServerFit:
    """Fit one engine's host time. Each format's least counts, since a busy host only adds."""
    bare, least = replace(prior, host_block_us=0, format_host_us={}), dict[str, float]()
    for server in servers:
        format = server.estimate.model.format
        for time_us in _host_block_us(server, bare):
            least[format] = min(time_us, least.get(format, time_us))
    usual_us = max(0, statistics.median_low(least.values() or [prior.host_block_us]))
    slow = {format: own for format, own in least.items() if own > _FORMAT_HOST * usual_us}
    return replace(prior, host_block_us=usual_us, format_host_us=prior.format_host_us | slow)


def _step_us(estimate: EstimatedServer, row: Measurement) -> float:
    sequences, new, context = map(int, row.parts.sizes.values())
    return estimate.prefill_us(new) if new > 1 else estimate.decode_us(sequences, context)


def _host_block_us(server: MeasuredServer, bare: ServerFit) -> list[float]:
    """Give the host's time for a block, beside its launches, in each step that waited for it."""
    outside = (row for row in server.steps if int(row.case["q"]) > server.facts.captured_tokens)
    waits = (row.host_us or 0 for row in outside if waits_for_host(row))
    estimate = server.under(bare)
    return [(time_us - estimate.host_us) / estimate.model.blocks for time_us in waits]


def _reserve_bytes(server: MeasuredServer, bare: ServerFit) -> float:
    estimate = server.under(bare)
    return estimate.free_bytes * (1 - server.facts.cache_tokens / max(1, estimate.cache_tokens))
