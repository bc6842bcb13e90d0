"""What a worker does with a tile: compile it, screen it, or put it through the whole check."""

import contextlib
import gc
import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles
from narrowbench.harness.checking.trials import Subject, failing
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.measuring.bench import Bench
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.operations import OPERATIONS, weight_cache
from narrowbench.harness.records.cells import Cell, UnsupportedError
from narrowbench.harness.records.host_capacity import process_capacity
from narrowbench.harness.records.probe_cells import probe_cells, with_partial_tile
from narrowbench.harness.records.results import METHODS, Measurement
from narrowbench.harness.records.text import error_text, message_of
from narrowbench.harness.records.tile_jobs import (
    Attempt,
    Compile,
    Compiled,
    Describe,
    Described,
    LoadFiles,
    Request,
    TileAnswer,
    TileOutcome,
    TileTrial,
    TuningJob,
)
from narrowbench.harness.records.tiles import write_tile_files
from narrowbench.harness.timing.fixed_count import fixed_count_sampler
from narrowbench.harness.worker.precompile.forks import Variant, compile_variants, missing_variants

_HOST_BYTES_EACH = 1 << 30  # What a fork adds, for its compiler.
_SHARE_FOR_LAYERS = 0.25  # Of the GPU's memory.
_FOLDER = "tiles"


def failure(error: Exception) -> TileOutcome:
    if isinstance(error, WrongResultError):
        return TileOutcome(status="wrong", reason=message_of(error))
    if isinstance(error, UnsupportedError):
        return TileOutcome(status="unsupported", reason=message_of(error))
    return TileOutcome(status="error", reason=error_text(error))


def load_files(engine: ExpertTiles, files: dict[str, str], folder: Path) -> None:
    write_tile_files(files, folder)
    os.environ[engine.variable] = str(folder.absolute())
    engine.forget_files()


class Session:
    def __init__(
        self, engine: ExpertTiles, bench: Bench, terms: TuningJob, beat: Callable[[], None]
    ) -> None:
        """Load the adapter to tune. `beat` tells the host that a long request is getting on."""
        self._engine, self._bench, self._terms, self._beat = engine, bench, terms, beat
        self._adapter = adapters.load(terms.adapter)
        self._measurer = Measurer(bench, lambda row: beat(), seed=terms.seed)
        self._sample = fixed_count_sampler(bench.device, bench.make_cold)
        self._layers: dict[Hashable, Subject] = {}
        self._compiled: set[Variant] = set()

    def answer(self, request: Request) -> TileAnswer:
        match request:
            case Describe():
                return self._describe(request.cell)
            case Compile():
                return self._compile(request)
            case LoadFiles():
                load_files(self._engine, request.files, Path(_FOLDER))
                return TileOutcome(status="ok")
            case Attempt():
                if request.depth in ("check", "recheck"):
                    return self._check(request.trial, probed=request.depth == "recheck")
                return self._time(request)

    def with_health(self, answer: TileAnswer) -> TileAnswer:
        if isinstance(answer, TileOutcome) and not self._bench.is_usable():
            return replace(answer, retiring=True)
        return answer

    def _describe(self, cell: Cell) -> Described:
        layer, gpu = self._layer(cell).kernel, self._bench.gpu
        return Described(
            schedule=self._engine.schedule(layer.run),
            library=layer.library,
            gpu=gpu,
            shared_bytes=_properties().shared_memory_per_block_optin if gpu else None,
        )

    def _compile(self, request: Compile) -> Compiled:
        """Compile what the trials need, and give each one's fault.

        A fault that only a probe's shape has is left for the check to judge.
        """
        kernel = self._engine.kernel()
        needs = [self._variants(trial) for trial in request.trials]
        probes = [
            self._variants(replace(trial, cell=cell))
            for trial in (request.trials if request.with_probes else [])
            for cell in (*probe_cells(trial.cell).values(), with_partial_tile(trial.cell))
            if cell
        ]
        new = [item for own in (*needs, *probes) for item in own if item not in self._compiled]
        jobs = self._terms.jobs or max(1, process_capacity(_HOST_BYTES_EACH))
        faults = compile_variants(kernel, new, jobs, self._terms.timeout_s, self._beat)
        self._compiled |= set(new) - faults.keys()
        return Compiled(faults=[next(filter(None, map(faults.get, own)), None) for own in needs])

    def _variants(self, trial: TileTrial) -> list[Variant]:
        self._beat()
        # The attempt meets the same fault, and reports it.
        with contextlib.suppress(Exception):
            return missing_variants(self._engine.kernel(), self._subject(trial).kernel.run)
        return []

    def _time(self, request: Attempt) -> TileOutcome:
        subject = self._subject(request.trial)
        try:
            with self._engine.watching() as launched, failing(step="first-call"):
                subject.judge(subject.run())
            if request.depth == "screen":
                times = self._sample(subject.kernel.run, request.samples)
            else:
                timing = self._bench.timer(subject.kernel.run)
                with failing(step="last-timed-call"):
                    subject.judge(timing.last_result)
                times = timing.samples_us
        except WrongResultError:
            self._discard_if_spoilt(request.trial.cell)
            raise
        return TileOutcome(status="ok", samples_us=times, launched=launched)

    def _discard_if_spoilt(self, cell: Cell) -> None:
        """Drop the kept layers if this one now gives a wrong result.

        A wrong tile may have written to the inputs, and must not get the next one blamed.
        """
        layer = self._layer(cell)
        try:
            layer.judge(layer.run())
        except WrongResultError:
            self._layers.clear()
            weight_cache.forget()

    def _check(self, trial: TileTrial, *, probed: bool) -> TileOutcome:
        self._layers.clear()
        engine, tile = self._engine, trial.tile
        adapter = replace(
            self._adapter,
            prepare=lambda inputs: engine.forcing(self._adapter.prepare(inputs), tile),
        )
        # The probes' verdicts are kept by implementation, so each tile must be its own.
        cell = replace(trial.cell, impl=f"{trial.cell.impl} {tile or 'default'}")
        row = Measurement.pending(cell, METHODS[self._terms.device], run="")
        row = self._measurer.measure(row, adapter, probed=probed)
        return TileOutcome(status=row.status, reason=row.reason, samples_us=row.samples_us)

    def _subject(self, trial: TileTrial) -> Subject:
        layer = self._layer(trial.cell)
        return replace(layer, kernel=self._engine.forcing(layer.kernel, trial.tile))

    def _layer(self, cell: Cell) -> Subject:
        """Give a cell's layer, and build it if it is not kept.

        The search goes round the token counts, so their layers are kept while memory allows.
        """
        key, adapter = cell.parts.label, self._adapter
        if key not in self._layers:
            adapter.needs.admit(cell.case, self._bench.capability, lift_gates=False)
            while self._layers and self._is_crowded():
                self._layers.popitem()
            problem = OPERATIONS[cell.op].build(cell.case, self._bench.device)
            self._layers[key] = Subject.prepare(adapter, problem)
        return self._layers[key]

    def _is_crowded(self) -> bool:
        if self._bench.gpu is None:
            return False
        gc.collect()  # An engine's layers refer to themselves.
        return bool(torch.cuda.memory_allocated() > _SHARE_FOR_LAYERS * _properties().total_memory)


def _properties() -> Any:
    return torch.cuda.get_device_properties(0)
