"""The private protocol between the host and one worker: files in a shared folder."""

import json
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Gpu, Measurement, Method
from narrowbench.harness.records.servers import ServerJob

JOB_FILE = "job.json"
TASK_FILE = "task.json"
EVENTS_FILE = "events.jsonl"
# The host holds a lock on this file for as long as it wants the worker to live.
LEASE_FILE = "lease"
# A worker that is started ahead of its job finds this, and waits for the host to unlock it.
STANDBY_FILE = "standby.json"
WAITING_FILE = "waiting"  # It makes this once it has imported everything.
# Where the stage holds a user's own kernel files.
USER_PACKAGE = "narrowbench_user"


@dataclass(frozen=True, kw_only=True)
class Job:
    run: str
    device: Device
    cells: list[Cell]
    adapters: dict[str, str]  # By `adapter_key`, as addresses.
    jit_cache: str
    method: Method
    lift_gates: bool = False
    compile_jobs: int | None = None  # None for as many as the machine can run.
    only_compiles: bool = False
    workers: int = 1  # How many share this machine, each on its own GPU.
    timeout_s: float = 900
    harness_digest: str = ""
    seed: int = 0  # Of the check's fresh inputs and probes.
    # The places in `cells` of those that passed their probes in an earlier round.
    probed: list[int] = field(default_factory=list)
    # What earlier workers' probes found, by `Cell.variant_key`.
    faults: dict[str, Reason] = field(default_factory=dict)
    # These are only compiled, for a server that will need their kernels.
    served: list[Cell] = field(default_factory=list)
    server: ServerJob | None = None  # That all the cells are measured on, in place of adapters.

    @classmethod
    def read(cls, folder: Path) -> "Job":
        fields = json.loads((folder / JOB_FILE).read_text(encoding="utf-8"))
        cells = {name: [Cell(**cell) for cell in fields[name]] for name in ("cells", "served")}
        faults = {key: Reason(**reason) for key, reason in fields["faults"].items()}
        parsed = {**cells, "method": Method(**fields["method"]), "faults": faults}
        return cls(
            **fields | parsed | {"server": fields["server"] and ServerJob(**fields["server"])}
        )


@dataclass(frozen=True, kw_only=True)
class Standby:
    """What a worker can do before it has its job."""

    addresses: list[str]  # Of the adapters.
    capability: str | None
    jit_cache: str


@dataclass(frozen=True, kw_only=True)
class Task:
    """In place of a job: call a function, and write what it yields as one line of JSON."""

    function: str  # An address.
    arguments: dict[str, Any]
    jit_cache: str


@dataclass(frozen=True, kw_only=True)
class Clause:
    """The outcome of one step of the contract check."""

    op: str
    impl: str
    status: Literal["ok", "unsupported", "error"]
    details: list[str]  # What was reached, or else the reason.
    is_unmet_need: bool = False
    format: str | None = None  # Of the case's weights or cache.


def resolve(address: str) -> Any:
    """Import what an address names, such as "harness.adapters.vllm.gemm:triton"."""
    return pkgutil.resolve_name(f"narrowbench.{address}")


def vendor_package(vendor: str) -> str:
    """Give the address of the package that holds a vendor's adapters."""
    return f"harness.adapters.{vendor.replace('-', '_')}"


def adapter_key(op: str, impl: str) -> str:
    return f"{op} {impl}"


@dataclass(frozen=True, kw_only=True)
class Ready:
    """The worker has started, and this is what it found."""

    event: Literal["ready"] = "ready"
    gpu: Gpu | None
    cuda: str | None
    nvcc: str | None
    packages: dict[str, str]
    markers: dict[str, str]
    cuda_compat: str | None = None


@dataclass(frozen=True, kw_only=True)
class StartFailed:
    event: Literal["start-failed"] = "start-failed"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Compiling:
    """Progress in compiling ahead."""

    event: Literal["compiling"] = "compiling"
    done: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Began:
    """What is known of the current cell, for the host to store if the worker dies in it."""

    event: Literal["began"] = "began"
    row: Measurement


@dataclass(frozen=True, kw_only=True)
class Finished:
    event: Literal["finished"] = "finished"
    row: Measurement
    # The worker exits now, and the next cell is not to blame.
    retiring: bool = False
    # The row failed a probe that every cell of its variant would fail.
    fails_all_shapes: bool = False


Event = Ready | StartFailed | Compiling | Began | Finished
