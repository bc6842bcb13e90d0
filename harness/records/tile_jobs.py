"""The private protocol between `tune` and its worker: each request gets one answer, in order."""

from dataclasses import dataclass, field
from typing import Any, Literal

from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.results import Gpu, Status
from narrowbench.harness.records.tiles import Schedule, Tile

REQUESTS_FILE = "requests.jsonl"

# "screen" judges one call, and times a few. "time" judges the first and the last call of a whole
# timing. "check" is all that a run does to a cell, and "recheck" what it does in a later round.
Depth = Literal["screen", "time", "check", "recheck"]


@dataclass(frozen=True, kw_only=True)
class TuningJob:
    """What holds for all of a worker's requests."""

    vendor: str
    adapter: str  # The address of the backend that reads the tile files.
    device: Device
    seed: int
    jobs: int | None
    timeout_s: float


@dataclass(frozen=True)
class TileTrial:
    cell: Cell
    tile: Tile | None  # None leaves the choice to the engine.

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "TileTrial":
        return cls(Cell(**fields["cell"]), fields["tile"] and Tile(**fields["tile"]))


@dataclass(frozen=True)
class Describe:
    cell: Cell
    request: Literal["describe"] = "describe"


@dataclass(frozen=True)
class Compile:
    trials: list[TileTrial]
    with_probes: bool = False
    request: Literal["compile"] = "compile"


@dataclass(frozen=True)
class Attempt:
    trial: TileTrial
    depth: Depth
    samples: int = 1  # Of a screening.
    request: Literal["attempt"] = "attempt"


@dataclass(frozen=True)
class LoadFiles:
    """Put these files in a folder, and set the engine's variable to it."""

    files: dict[str, str]
    request: Literal["load"] = "load"


Request = Describe | Compile | Attempt | LoadFiles


def read_request(fields: dict[str, Any]) -> Request:
    match fields["request"]:
        case "describe":
            return Describe(Cell(**fields["cell"]))
        case "compile":
            return Compile(list(map(TileTrial.read, fields["trials"])), fields["with_probes"])
        case "attempt":
            return Attempt(TileTrial.read(fields["trial"]), fields["depth"], fields["samples"])
    return LoadFiles(fields["files"])


@dataclass(frozen=True, kw_only=True)
class Busy:
    """No answer yet, but no hang either."""

    answer: Literal["busy"] = "busy"


@dataclass(frozen=True, kw_only=True)
class Described:
    answer: Literal["described"] = "described"
    schedule: Schedule
    library: str | None
    gpu: Gpu | None
    shared_bytes: int | None  # The most shared memory that a block may have.


@dataclass(frozen=True, kw_only=True)
class Compiled:
    answer: Literal["compiled"] = "compiled"
    faults: list[str | None]  # For each trial, why it does not compile.


@dataclass(frozen=True, kw_only=True)
class TileOutcome:
    """The outcome of an attempt, or of any request that fails or has nothing more to tell."""

    answer: Literal["outcome"] = "outcome"
    status: Status
    reason: str | None = None
    samples_us: list[float] = field(default_factory=list)
    launched: list[Tile] = field(default_factory=list)  # By the first call of a timing.
    retiring: bool = False  # The device is broken, so this worker is of no more use.


TileAnswer = Busy | Described | Compiled | TileOutcome
