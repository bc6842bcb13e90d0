"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from narrowbench.harness.records.cells import Device
from narrowbench.harness.records.results import Power
from narrowbench.matrix.base.size_limits import MAX_DIMENSION
from narrowbench.matrix.runners.kinds import BuilderKind, RunnerKind

MOST_ROUNDS = 100

Form = Literal["text", "md", "json"]
Profiler = Literal["ncu", "chrome"]


Texts = list[str] | None
Sizes = list[int] | None

Envs = Annotated[Texts, Argument(metavar="[ENV]...", help="Default: each vendor's default pin.")]
Pins = Annotated[Texts, Argument(metavar="[ENV]...", help="Default: every pin.")]

Suites = Annotated[Texts, Option("--suite", metavar="NAME", help="Only this suite. Repeatable.")]
Impls = Annotated[
    Texts, Option("--impl", metavar="GLOB", help="Only these implementations. Repeatable.")
]
Shapes = Annotated[
    Texts,
    Option(
        "--shape",
        metavar="SHAPE",
        help="MxNxK, MxK or NAME=VALUE,... Replaces the suite's. Repeatable.",
    ),
]
Models = Annotated[
    Texts, Option(metavar="NAME...", help="Built-in or Hugging Face names, configs or folders.")
]
TpSizes = Annotated[
    Sizes,
    Option(metavar="N...", min=1, max=MAX_DIMENSION, help="Tensor-parallel sizes. Default: 1."),
]
EpSizes = Annotated[
    Sizes,
    Option(metavar="N...", min=1, max=MAX_DIMENSION, help="Expert-parallel sizes. Default: 1."),
]
OneTpSize = Annotated[
    Sizes, Option(metavar="N", min=1, max=MAX_DIMENSION, help="Tensor-parallel size. Default: 1.")
]
OneEpSize = Annotated[
    Sizes, Option(metavar="N", min=1, max=MAX_DIMENSION, help="Expert-parallel size. Default: 1.")
]
Tokens = Annotated[
    Sizes, Option("--m", metavar="N...", min=1, max=MAX_DIMENSION, help="Numbers of tokens.")
]
Mix = Annotated[
    Sizes,
    Option(
        "--m",
        metavar="N...",
        min=1,
        max=MAX_DIMENSION,
        help="Your steps' tokens. Repeats add weight.",
    ),
]
Settings = Annotated[
    Texts, Option("--set", metavar="FIELD=VALUE", help="Such as scales=pow2. Repeatable.")
]
Kernels = Annotated[
    list[Path] | None,
    Option("--kernel", metavar="PATH", help="A file or a folder of your own kernels. Repeatable."),
]
OwnMatrix = Annotated[
    Path | None,
    Option("--matrix", metavar="FILE", envvar="NARROWBENCH_MATRIX", help="TOML with further pins."),
]

Out = Annotated[
    Path | None, Option(metavar="DIR", help="For the results. Default: results/<date and time>.")
]
RunnerChoice = Annotated[
    RunnerKind, Option(help="auto is docker if a GPU is needed and it can reach one, else venv.")
]
Pythons = Annotated[
    Texts, Option(metavar="[ENV=]PATH", help="Use this interpreter as it is. Repeatable.")
]
DeviceChoice = Annotated[Device, Option(help="cpu is for trying things out.")]
EngineDevice = Annotated[Device, Option(help="The engines' kernels need cuda.")]
Gpu = Annotated[
    str | None,
    Option(metavar="INDEX|UUID", help="Several with commas, or all. Default: the first visible."),
]
OneGpu = Annotated[str | None, Option(metavar="INDEX|UUID", help="Default: the first visible.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="List the cells and what would be installed, and stop.")
]
Slow = Annotated[bool, Option("--slow", help="Also the backends that compile for many minutes.")]
Trust = Annotated[
    bool, Option("--trust", help="With --resume, install a lock that was not made on this machine.")
]
Resume = Annotated[bool, Option("--resume", help="Run only the cells that --out still lacks.")]
BuilderChoice = Annotated[BuilderKind, Option(help="What to make.")]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="The limit for one cell, compiling included.")
]
Jobs = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Processes that compile ahead. Default: one for each CPU."),
]
Seed = Annotated[
    int | None,
    Option(metavar="N", min=0, max=2**53, help="Replay a check. Default: drawn at random."),
]
PowerChoice = Annotated[
    Power | None, Option(help="The state that the GPU is timed in. Default: burst.")
]
SlurmName = Annotated[str | None, Option(metavar="NAME", help="As sbatch takes it.")]
SlurmGpuType = Annotated[str | None, Option(metavar="NAME", help="Such as h100.")]
SlurmTime = Annotated[
    str | None, Option(metavar="MINUTES|[DAYS-]HH:MM:SS", help="For each job. Default: 60.")
]
SlurmOptions = Annotated[
    Texts, Option(metavar="NAME[=VALUE]", help="Any other option of sbatch. Repeatable.")
]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Print each cell, and the output of builds.")
]

Baselines = Annotated[
    Texts, Option("--baseline", metavar="IMPL[@ENV]", help="Show speedups over this. Repeatable.")
]
MaxRounds = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        max=MOST_ROUNDS,
        help="The most rounds for a noisy cell. Default: on a GPU, three more than --rounds.",
    ),
]
FormChoice = Annotated[Form, Option("--format", help="What to write to stdout.")]
Threshold = Annotated[
    float, Option(metavar="PERCENT", help="A smaller change in time does not count.")
]
