"""Which expert layers of a model are tuned, in which engine, and at which token counts."""

from dataclasses import dataclass, replace

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import METHODS
from narrowbench.harness.records.tiles import FORMATS, MOST_TOKENS
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.layers import Layer, ModelShard
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.planning.model_layers import layer_shape
from narrowbench.matrix.planning.run_spec import RunSpec, make_run_spec
from narrowbench.matrix.planning.selection import Selection

SUITE = "moe"
TOKENS = [2**power for power in range(14)]


@dataclass(frozen=True)
class TunableEngine:
    vendor: str
    impl: str
    flag: str  # The server reads the files only under this.
    may_fuse_shared: bool = False  # Whether a shared expert can become one more routed expert.


def tunable_engines() -> dict[str, TunableEngine]:
    catalog, found = load_engines(), {}
    for vendor, (flag, backend) in catalog.tunable().items():
        fuses = bool(catalog.engines[vendor].fuses_shared)
        words = f"{flag.name} {backend.value}"
        found[vendor] = TunableEngine(vendor, backend.impls[SUITE], words, fuses)
    return found


@dataclass(frozen=True)
class TuningTarget:
    """One layer, which has its own file."""

    name: str
    cells: list[Cell]  # One for each token count, in rising order.


@dataclass(frozen=True)
class TuningPlan:
    model: str
    engine: TunableEngine
    spec: RunSpec
    targets: list[TuningTarget]

    @property
    def adapter(self) -> str:
        return self.spec.matrix.implementations[SUITE][self.engine.impl].adapter


def plan_tuning(model: str, env: str, selection: Selection) -> TuningPlan:
    engines = tunable_engines()
    engine = next((own for name, own in engines.items() if _is_of(env, name)), None)
    if engine is None:
        raise UsageError(f"{env!r} reads no tile files; choose a release of {' or '.join(engines)}")
    if len(splits := lookup.splits(selection.tp_sizes, selection.ep_sizes)) > 1:
        raise UsageError("tune takes one TP size and one EP size")
    tokens = sorted(set(selection.ms or TOKENS))
    if tokens[-1] > MOST_TOKENS // 2:
        raise UsageError(f"--m: tune takes at most {MOST_TOKENS // 2} tokens, not {tokens[-1]}")
    share = lookup.find_one(model).checkpoint.on_one_gpu(*splits[0])
    layers = _expert_layers(share, selection.settings)
    specs = [_run_spec(layer, tokens, env, engine, selection) for layer in layers]
    # Whether the server fuses depends on the model and its flags, and changes the file's name.
    if engine.may_fuse_shared:
        for fused in list(filter(None, map(share.with_shared_expert, layers))):
            layers.append(fused)
            specs.append(_run_spec(fused, tokens, env, engine, _without_counts(selection)))
    targets = [
        TuningTarget(layer.name, [c for c in spec.plan if c.op == SUITE and c.role == "contender"])
        for layer, spec in zip(layers, specs, strict=True)
    ]
    if any(len(target.cells) != len(tokens) for target in targets):
        raise UsageError("--set: tune takes one value for each field")
    for target in targets:
        _require_tunable(share.name, str(target.cells[0].case["format"]))
    if (form := targets[0].cells[0].case["format"]) != (own := layers[0].format):
        terminal.warn(
            f"{share.name} has its experts in {own}; these tiles are for a copy in {form}"
        )
    return TuningPlan(share.name, engine, specs[0], targets)


def _is_of(env: str, vendor: str) -> bool:
    return env == vendor or env.startswith((f"{vendor}-", f"{vendor}+"))


def _expert_layers(share: ModelShard, settings: list[str]) -> list[Layer]:
    given = _fields_in(settings)
    layers = [layer for layer in share.layers if layer.kind == "moe"]
    if not layers:
        raise UsageError(f"{share.name} has no experts, and only their kernel reads a tile file")
    if "ep_size" in given:
        raise UsageError("--set ep_size does not divide a model's experts; use --ep-sizes")
    if "format" not in given:
        if share.unservable:
            raise UsageError(f"{share.name}: {share.unservable}")
        if not any(layer.format in FORMATS for layer in layers):
            _require_tunable(share.name, layers[0].format)
        for layer in (layer for layer in layers if layer.format not in FORMATS):
            terminal.warn(f"{share.name}: its {layer.name} in {layer.format} are not tuned")
        layers = [layer for layer in layers if layer.format in FORMATS]
    activations = load_suites()[SUITE].fields["activation"]
    for layer in layers:
        if "activation" not in given and layer.activation not in activations:
            raise UsageError(f"{share.name}: no suite has the activation {layer.activation}")
    return layers


def _without_counts(selection: Selection) -> Selection:
    """Drop a routing that comes from a user's file, which has no count for the shared expert."""
    built_in, kept = load_suites()[SUITE].fields["routing"], []
    for text in selection.settings:
        if (
            _fields_in([text]) == {"routing"}
            and text.partition("=")[2].strip().lower() not in built_in
        ):
            terminal.warn("the layer with the shared expert is tuned with uniform routing")
        else:
            kept.append(text)
    return replace(selection, settings=kept)


def _require_tunable(model: str, form: str) -> None:
    if form not in FORMATS:
        raise UsageError(
            f"{model}: experts in {form} run on other kernels. tune takes {', '.join(FORMATS)}"
        )


def _fields_in(settings: list[str]) -> set[str]:
    return {text.partition("=")[0].strip().lower().replace("-", "_") for text in settings}


def _run_spec(
    layer: Layer, tokens: list[int], env: str, engine: TunableEngine, asked: Selection
) -> RunSpec:
    operation, given = load_suites()[SUITE].operation, _fields_in(asked.settings)
    own = {"format": layer.format} | layer.fields
    selection = Selection(
        device=asked.device,
        suites=[SUITE],
        impls=[engine.impl],
        shapes=[shape for count in tokens if (shape := layer_shape(operation, layer, count))],
        settings=[
            *(f"{name}={own[name]}" for name in operation.fields if name in own.keys() - given),
            *asked.settings,
        ],
        matrix=asked.matrix,
    )
    return make_run_spec([env], selection, METHODS[asked.device], 1, lift_gates=False)
