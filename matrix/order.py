"""What to measure, complete enough to be sent to another machine."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from harness.records.cells import Cell, Device
from harness.records.results import Method, PlannedEnvironment, PlannedModel, Run
from matrix import __version__, source
from matrix.config import Environment, Matrix
from matrix.locks import Lock
from matrix.tensor_files import StoredTensor, stage_tensors
from matrix.user_kernels import Files


@dataclass(frozen=True, kw_only=True)
class Order:
    matrix: Matrix
    envs: list[Environment]
    locks: dict[str, Lock]
    resolve: Callable[[str], str]  # Gives an environment's full name.
    plan: list[Cell]
    device: Device
    method: Method
    lift_gates: bool = False
    tensors: list[StoredTensor] = field(default_factory=list)
    models: list[PlannedModel] = field(default_factory=list)
    user_files: Files = field(default_factory=dict)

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
            models=self.models,
        )
