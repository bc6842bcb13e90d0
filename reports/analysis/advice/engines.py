"""What can be set in a serving engine. Its file in `matrix/vendors/` fills these in."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from narrowbench.harness.records.advice_request import AdviceRequest, AskedLayer
from narrowbench.harness.records.results import Gpu

# The value of each flag that a command line sets.
Choices = dict[str, str]
# Among them, this stands for the files from `tune`, which an engine takes by a variable.
TILES = "--tiles"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One value of a flag."""

    value: str
    impls: dict[str, str]  # By operation.
    # In place of a layer's own operation, as where it leaves the activations in BF16.
    measured_as: dict[str, str] = field(default_factory=dict)
    formats: list[str] | None = None
    variables: dict[str, str] = field(default_factory=dict)  # That it is measured with.
    only_with: dict[str, list[str]] = field(default_factory=dict)  # Values of other flags.
    is_tunable: bool = False  # By `narrowbench tune`.
    is_slow: bool = False  # To compile.
    rounding: str | None = None  # Why its error is larger than the default's.
    min_capability: list[int] | None = None
    max_capability: list[int] | None = None

    def runs_on(self, gpu: Gpu | None) -> bool:
        """Tell whether it is for this GPU. Without one, only a measurement can say."""
        if not (gpu and (found := list(map(int, re.findall(r"[0-9]{1,9}", gpu.capability))))):
            return True
        return (self.min_capability or found) <= found <= (self.max_capability or found)

    def op_for(self, layer: AskedLayer) -> str:
        return self.measured_as.get(layer.op or "", layer.op or "")

    def goes_with(self, values: Mapping[str, str]) -> bool:
        """Tell whether it may be used where the other flags have these values."""
        return all(values.get(flag) in allowed for flag, allowed in self.only_with.items())

    def is_for(self, layer: AskedLayer) -> bool:
        has_format = self.formats is None or layer.format in self.formats
        return has_format and self.op_for(layer) in self.impls


_CUBLAS = Backend(value="auto", impls={"bf16-gemm": "torch/bf16"})


@dataclass(frozen=True, kw_only=True)
class Flag:
    name: str
    kind: str  # Of the layers that it chooses kernels for.
    default: Backend
    backends: list[Backend]

    @property
    def is_tunable(self) -> bool:
        return any(backend.is_tunable for backend in self.backends)

    @property
    def layers(self) -> str:
        return "expert layers" if self.kind == "moe" else f"{self.kind} layers"

    def covered(self, question: AdviceRequest) -> list[AskedLayer]:
        """Give the layers that this flag covers.

        There are none if it would also change a layer that cannot be checked.
        """
        own = [layer for layer in question.layers if layer.kind == self.kind]
        reached = [layer for layer in own if self.kind != "dense" or layer.format != "bf16"]
        return reached if all(map(self.default.is_for, reached)) else []

    def rivals(self, question: AdviceRequest) -> list[Backend]:
        """Give the backends that have a kernel for every covered layer.

        One value of the flag holds for them all.
        """
        layers = self.covered(question)
        return [item for item in self.backends if layers and all(map(item.is_for, layers))]


@dataclass(frozen=True, kw_only=True)
class LossyFlag:
    """A flag that has the engine keep some layers in a smaller format than the model's own."""

    name: str
    value: str
    kinds: list[str]
    format: str


@dataclass(frozen=True)
class ServerSettings:
    """What is typed, besides the program and the model."""

    variables: dict[str, str]
    arguments: list[str]


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """How an engine shares its cache among full, window and recurrent layers."""

    pads_groups: bool = False  # Whether each kind's layers take room in groups of one size.
    window_share: float | None = None  # Of the cache's tokens, if window layers get a fixed one.
    state_share: float | None = None  # Of its memory, if recurrent states get a fixed one.
    state_copies: int = 1  # That it counts for each sequence, for its prefix cache.
    state_itemsize: int = 4


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    oldest: str
    serve: list[str]  # The model comes next.
    tp_flag: str
    ep_flag: str
    ep_takes_size: bool  # If not, all the GPUs of TP share the experts, or none do.
    flags: list[Flag]
    # Each takes a number: of pipeline stages, of the largest prefill in a graph, and of any step.
    pp_flag: str | None = None
    graph_flag: str | None = None
    step_flag: str | None = None
    with_graphs: Choices = field(default_factory=dict)  # What larger graphs need beside them.
    lossy: list[LossyFlag] = field(default_factory=list)
    # Flags that get a server started, by the words with which it refuses to start without them.
    remedies: dict[str, Choices] = field(default_factory=dict)
    # For `estimate`. By operation: what a server runs, where no flag's default has been measured.
    stand_ins: dict[str, list[str]] = field(default_factory=dict)
    mixes_phases: bool = True  # Whether a step may both read prompts and decode.
    cache: CacheLayout = field(default_factory=CacheLayout)
    # By compute capability and format: the share of their size that loading adds to experts.
    expert_overheads: dict[str, dict[str, float]] = field(default_factory=dict)
    # The model types whose shared expert it may run as one more expert.
    fuses_shared: list[str] = field(default_factory=list)
    refuses: list[str] = field(default_factory=list)  # Features of a checkpoint.
    # The value of --quantization, by a method that only a file beside the config states.
    side_file_methods: dict[str, str] = field(default_factory=dict)

    def default_for(self, layer: AskedLayer) -> Backend | None:
        if layer.op == "bf16-gemm":
            return _CUBLAS
        defaults = (flag.default for flag in self.flags if flag.kind == layer.kind)
        return next((backend for backend in defaults if backend.is_for(layer)), None)

    def backend(self, flag: Flag, choices: Choices) -> Backend:
        return next((x for x in flag.backends if x.value == choices.get(flag.name)), flag.default)

    @property
    def fixed_choices(self) -> list[tuple[str, str]]:
        """Give each flag and value that `advise` can give a server, except the sizes."""
        pairs = [(own.name, backend.value) for own in self.flags for backend in own.backends]
        pairs += [(own.name, own.value) for own in self.lossy]
        further = self.with_graphs, *self.remedies.values()
        return pairs + [pair for own in further for pair in own.items()]

    def has_choice(self, flag: str, value: str) -> bool:
        """Tell whether `advise` could give a server this flag with this value."""
        takes_number = flag in (self.pp_flag, self.graph_flag, self.step_flag)
        return (flag, value) in self.fixed_choices or (takes_number and value.isdecimal())

    def settings(self, choices: Choices) -> ServerSettings:
        backends = (self.backend(flag, choices) for flag in self.flags if flag.name in choices)
        return ServerSettings(
            {name: value for backend in backends for name, value in backend.variables.items()},
            [word for pair in choices.items() if pair[0] != TILES for word in pair],
        )

    def sharing(self, tp_size: int, ep_size: int) -> list[str]:
        tp = [self.tp_flag, str(tp_size)] * (tp_size > 1)
        return tp + [self.ep_flag, *[str(ep_size)] * self.ep_takes_size] * (ep_size > 1)

    def quantization(self, side_file_method: str | None) -> list[str]:
        value = self.side_file_methods.get(side_file_method or "")
        return ["--quantization", value] if value else []

    def command(self, model: str, question: AdviceRequest, settings: ServerSettings) -> str:
        sharing = self.sharing(question.tp_size, question.ep_size)
        loading = self.quantization(question.side_file_method)
        if question.revision:
            model = model.removesuffix(f"@{question.revision}")
            loading += ["--revision", question.revision]
        if question.needs_own_code:
            loading.append("--trust-remote-code")
        # A folder's name may begin as an option does.
        model = f"./{model}" if model.startswith("-") else model
        variables = [f"{name}={shlex.quote(value)}" for name, value in settings.variables.items()]
        words = [*self.serve, model, *loading, *sharing, *settings.arguments]
        return " ".join([*variables, shlex.join(words)])
