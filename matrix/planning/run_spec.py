"""What to measure, complete enough to be sent to another machine."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from narrowbench import __version__
from narrowbench.harness.records.advice_request import AdviceRequest
from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.results import (
    Method,
    PlannedEnvironment,
    PlannedModel,
    Run,
)
from narrowbench.matrix.base import source
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.releases import with_releases
from narrowbench.matrix.catalog.environments.unlocked import as_locked_so_far, locks_so_far
from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.catalog.inputs.tensor_files import StoredTensor, stage_tensors
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.catalog.user_kernels.discovery import (
    Files,
    find_kernels,
    hosting,
    read_kernel_files,
    with_kernels,
)
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.rounds import NoisyRounds, RoundPolicy, choose_cap, in_rounds
from narrowbench.matrix.planning.selection import Selection


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    matrix: Matrix
    envs: list[Environment]
    locks: dict[str, Lock]
    resolve: Callable[[str], str]  # Gives an environment's full name.
    plan: list[Cell]
    max_rounds: int
    device: Device
    method: Method
    lift_gates: bool = False
    tensors: list[StoredTensor] = field(default_factory=list)
    models: list[PlannedModel] = field(default_factory=list)
    user_files: Files = field(default_factory=dict)
    question: AdviceRequest | None = None
    verifies: bool = False  # Whether the question's servers are started again, once chosen.
    slow_left_out: list[str] = field(default_factory=list)

    @property
    def round_policy(self) -> RoundPolicy:
        policy: RoundPolicy = NoisyRounds(self.max_rounds)
        if self.question is None or self.plan[0].is_server:
            return policy
        # These need pandas, which a plain run imports only while its workers start.
        from narrowbench.matrix.planning.advice_rounds import EliminationRounds
        from narrowbench.matrix.planning.server_rounds import ServerRounds

        if self.plan[-1].round == 1 < self.max_rounds:
            policy = EliminationRounds()
        return ServerRounds(policy, self.verifies) if self.searches_servers else policy

    def likely_servers(self, folder: Path) -> list[list[Cell]]:
        """Give the cells of each server that its question is likely to need yet."""
        from narrowbench.matrix.planning.server_rounds import coming_servers

        return coming_servers(folder, self.verifies) if self.searches_servers else []

    @property
    def searches_servers(self) -> bool:
        """Tell whether servers follow its plan. `reproduce` can have them in the plan instead."""
        return bool(self.question and self.question.has_servers and not self.plan[0].is_server)

    @property
    def needs_one_gpu(self) -> bool:
        """Tell whether its times are added up, and so must all come from one card."""
        return self.question is not None

    def stage(self, folder: Path, cells: list[Cell]) -> None:
        """Add what these cells need to a staged harness."""
        source.stage_kernels(folder, self.user_files)
        stage_tensors(self.tensors, [cell.case for cell in cells], folder)

    def describe(self, gpu: str | None, harness: source.Harness) -> Run:
        return Run(
            run=uuid.uuid4().hex[:12],
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            narrowbench_version=__version__,
            narrowbench_commit=source.commit(),
            harness_digest=harness.digest,
            harness_files=harness.files,
            user_files={
                name: hashlib.sha256(data).hexdigest() for name, data in self.user_files.items()
            },
            device=self.device,
            gpu=gpu,
            method=self.method,
            lift_gates=self.lift_gates,
            environments=[
                PlannedEnvironment(
                    name=env.name,
                    vendor=env.vendor,
                    version=env.version,
                    lock_digest=self.locks[env.name].digest,
                    libraries=env.libraries,
                )
                for env in self.envs
            ],
            plan=self.plan,
            max_rounds=self.max_rounds,
            models=self.models,
            question=self.question,
            slow_left_out=self.slow_left_out,
        )


def make_run_spec(
    names: list[str],
    selection: Selection,
    method: Method,
    rounds: int,
    *,
    lift_gates: bool,
    max_rounds: int | None = None,
    resumed: Path | None = None,
    dry_run: bool = False,
) -> RunSpec:
    """Turn a selection into a run's specification.

    A dry run locks nothing, so its specification may lack a release's lock.
    """
    pins, files = open_matrix(selection.matrix), read_kernel_files(selection.kernels)
    kernels = find_kernels(files)
    pins = (
        as_locked_so_far(pins, names)
        if dry_run
        else with_releases(pins, names, resumed, is_trusted=selection.trusts_resumed)
    )
    matrix, envs = (
        with_kernels(pins, kernels),
        hosting(pins.select(names, own_builds=True), kernels),
    )
    planned = make_plan(matrix, load_suites(), envs, selection)
    envs = [env for env in envs if any(cell.env == env.name for cell in planned.cells)]
    impls = {cell.impl for cell in planned.cells}
    if kernels and not any(kernel.impl in impls for kernel in kernels):
        left_out = ", ".join(f"{kernel.impl} ({kernel.op})" for kernel in kernels)
        ops = {kernel.op for kernel in kernels}
        hint = "".join(
            f"; add --suite {name}"
            for name, suite in load_suites().items()
            if suite.on_request and ops & {*suite.ops} and name not in selection.suites
        )
        raise UsageError(f"these options leave no case for {left_out}{hint}")
    return RunSpec(
        matrix=matrix,
        envs=envs,
        locks=locks_so_far(envs, resumed) if dry_run else {e.name: read_lock(e) for e in envs},
        resolve=pins.full_name,
        plan=in_rounds(planned.cells, rounds),
        max_rounds=choose_cap(rounds, max_rounds, selection.device),
        device=selection.device,
        method=method,
        lift_gates=lift_gates,
        tensors=planned.tensors,
        models=lookup.planned(selection.models, selection.tp_sizes, selection.ep_sizes),
        user_files=pins.user_files | files | planned.files,
        slow_left_out=planned.slow_left_out,
    )
