"""Plan `advise`: a model's layers, under each backend that an engine's flags can select."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowbench.harness.records.advice_request import AdviceRequest, AskedLayer, Traffic
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import Cell, Role
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.results import Method
from narrowbench.harness.records.routing import SHARED
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.releases import with_releases
from narrowbench.matrix.catalog.environments.unlocked import as_locked_so_far, locks_so_far
from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.catalog.models import lookup, truncation
from narrowbench.matrix.catalog.models.context_length import require_within_context
from narrowbench.matrix.catalog.models.layers import SHARED_EXPERT, Checkpoint, Layer, ModelShard
from narrowbench.matrix.catalog.models.whole_model import whole_model
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.planning.model_layers import layer_shape
from narrowbench.matrix.planning.plan import ceilings_for, matches, require_matches
from narrowbench.matrix.planning.rounds import require_within_limit
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.planning.settings import Settings, parse_settings
from narrowbench.matrix.planning.tuned_tiles import read_tiles
from narrowbench.reports.analysis.advice.engines import EngineSpec

_QUICK_STEPS = [1, 4096]
_INT4_GROUP = 128
_EXTRA_ROUNDS = 3
# Latent attention absorbs the first in decode, and SGLang may make the second one more expert.
_FOLDED = ("kv_b", SHARED_EXPERT)
# SGLang fuses a shared expert only beside DeepSeek's 256, and in none of the four-bit formats.
_FUSED_EXPERTS, _FUSED_FORMATS = 257, ("fp8-block", "fp8-channel", "fp8-tensor", "bf16")


@dataclass(frozen=True, kw_only=True)
class Effort:
    rounds: int
    max_rounds: int | None = None
    with_slow: bool = False
    traffic: Traffic = field(default_factory=Traffic)
    with_servers: bool = True
    verifies: bool = False
    tiles: Path | None = None  # A folder from `tune`.


def plan_advice(
    names: list[str],
    selection: Selection,
    method: Method,
    effort: Effort,
    resumed: Path | None,
    *,
    dry_run: bool = False,
) -> RunSpec:
    """Plan the first round for the selection's one model. `EliminationRounds` adds the others."""
    if names and selection.models[0] in load_engines().engines:
        raise UsageError(f"the model comes first: narrowbench advise MODEL {selection.models[0]}")
    pins = open_matrix(selection.matrix)
    pins = (
        as_locked_so_far(pins, names)
        if dry_run
        else with_releases(pins, names, resumed, is_trusted=selection.trusts_resumed)
    )
    envs = pins.select(names or list(load_engines().engines), own_builds=True)
    engines = {env.name: _engine(env) for env in envs}
    settings = _routing_only(selection.settings)
    model = lookup.find_one(*selection.models)
    share = _share(model, selection)
    engines = _those_that_load(engines, model.checkpoint, is_named=bool(names))
    question = _question(model, share, selection, settings, effort)
    model_type = model.checkpoint.config.get("model_type")
    if not settings.values and any(model_type in own.fuses_shared for own in engines.values()):
        question = _with_fusion(question, share, settings)
    question = _with_servers(question, model.checkpoint, share, effort)
    if effort.tiles:
        question = replace(question, tiles=read_tiles(effort.tiles, question, list(engines)))
    cap = effort.max_rounds or effort.rounds + _EXTRA_ROUNDS
    if cap < effort.rounds:
        raise UsageError(f"--max-rounds {cap} is less than --rounds {effort.rounds}")

    every = {env: list(_cells(env, engine, question)) for env, engine in engines.items()}
    _require_a_choice(every, share, is_named=bool(names))
    _require_planned(selection.impls, every, engines, question)
    plan: list[Cell] = []
    for env, own in every.items():
        if own:
            _require_sharing(env, engines[env], question)
            defaults = {i for flag in engines[env].flags for i in flag.default.impls.values()}
            globs = [*(selection.impls or ["*"]), *defaults]
            kept = [cell for cell in own if matches(cell.impl, globs)]
            kept += _alternative_cells(env, engines[env], question)
            plan += ceilings_for(pins, kept, selection.device) + kept
    require_within_limit(len(plan) * cap)
    envs = [env for env in envs if every.get(env.name)]
    return RunSpec(
        matrix=pins,
        envs=envs,
        locks=locks_so_far(envs, resumed) if dry_run else {e.name: read_lock(e) for e in envs},
        resolve=pins.full_name,
        plan=list({cell.key: cell for cell in plan}.values()),
        max_rounds=cap,
        device=selection.device,
        method=method,
        models=lookup.planned(selection.models, selection.tp_sizes, selection.ep_sizes),
        user_files=pins.user_files | settings.routings.files,
        question=question,
        verifies=effort.verifies,
    )


def _engine(env: Environment) -> EngineSpec:
    if engine := load_engines().engine_of(env):
        return engine
    known = (f"{name} {engine.oldest} or later" for name, engine in load_engines().engines.items())
    raise UsageError(f"there is no advice for {env.name}, only for {', and '.join(known)}")


def _those_that_load(
    engines: dict[str, EngineSpec], checkpoint: Checkpoint, *, is_named: bool
) -> dict[str, EngineSpec]:
    """Leave out an engine that refuses the checkpoint, unless it was named or is the last."""
    reasons = {env: load_engines().refusal(engine, checkpoint) for env, engine in engines.items()}
    refusals = [f"{env} does not load {why}" for env, why in reasons.items() if why]
    if refusals and (is_named or all(reasons.values())):
        raise UsageError(f"{checkpoint.name} cannot be served: {'; '.join(refusals)}")
    for refusal in refusals:
        terminal.warn(f"{refusal}, so that engine is left out")
    return {env: engine for env, engine in engines.items() if not reasons[env]}


def _routing_only(texts: list[str]) -> Settings:
    settings = parse_settings(texts, load_suites().values())
    if settings.values.keys() - {"routing"} or len(settings.values.get("routing", ())) > 1:
        raise UsageError("--set can give one routing here; the model decides the rest")
    return settings


def _share(model: lookup.Model, selection: Selection) -> ModelShard:
    splits = lookup.splits(selection.tp_sizes, selection.ep_sizes)
    if len(splits) > 1:
        raise UsageError(
            "a server has one size of each, so --tp-sizes and --ep-sizes take one number"
        )
    tp_size, ep_size = splits[0]
    share = model.checkpoint.on_one_gpu(tp_size, ep_size)
    if ep_size > 1 and not share.has_experts:
        raise UsageError(f"--ep-sizes divides a layer of experts, and {share.name} has none")
    if tp_size % ep_size:
        raise UsageError(f"EP takes its GPUs from TP, so add --tp-sizes {ep_size} or a multiple")
    if share.unservable:
        raise UsageError(f"{share.name}: {share.unservable}")
    return share


def _question(
    model: lookup.Model, share: ModelShard, selection: Selection, settings: Settings, effort: Effort
) -> AdviceRequest:
    layers = [_asked(layer, settings) for layer in share.layers]
    if settings.values and not any("routing" in layer.case for layer in layers):
        raise UsageError(f"--set routing is for experts, and none of {share.name}'s are measured")
    traffic = effort.traffic
    steps = _QUICK_STEPS if selection.quick else traffic.decodes + traffic.prefills
    return AdviceRequest(
        model=share.name,
        is_local=model.path is not None,
        tp_size=share.tp_size,
        ep_size=share.ep_size,
        layers=settings.routings.fitting(layers, lambda layer: layer.case)
        + _attention(share, traffic, "bf16"),
        left_out=share.left_out,
        tokens=sorted(selection.ms) or steps,
        is_mix=bool(selection.ms),
        rounds=effort.rounds,
        with_slow=effort.with_slow,
        revision=model.checkpoint.revision,
        side_file_method=model.checkpoint.side_file_method,
        needs_own_code=model.checkpoint.needs_own_code,
        traffic=traffic,
    )


def _attention(share: ModelShard, traffic: Traffic, kv_format: str) -> list[AskedLayer]:
    """Give the attention layers, if every step can be measured on them all."""
    if share.attention_left_out or any(layer.latent for layer in share.attention):
        return []
    fields: Case = {"context": traffic.context, "kv_format": kv_format, "inputs": "gaussian"}
    return [
        AskedLayer(
            name=layer.name,
            kind="attention",
            format=kv_format,
            count=layer.count,
            op="attention",
            case=layer.sizes | fields | layer.fields,
        )
        for layer in share.attention
    ]


def _with_servers(
    question: AdviceRequest, checkpoint: Checkpoint, share: ModelShard, effort: Effort
) -> AdviceRequest:
    """Add what a server would load, and the formats that a lossy command line may have."""
    if effort.with_servers:
        require_within_context(checkpoint.name, checkpoint.most_tokens, effort.traffic)
    try:
        if not effort.with_servers:
            raise UsageError("--layers-only starts none")
        if question.ep_size > 1:
            raise UsageError("under expert parallelism, one GPU alone would get every token")
        if question.needs_own_code:
            raise UsageError("the model needs its own code, which narrowbench does not run")
        served = truncation.share_of(checkpoint, question.tp_size)
    except UsageError as obstacle:
        if effort.verifies or effort.tiles:
            option = "--verify" if effort.verifies else "--tiles"
            raise UsageError(f"{option} needs a server, but {obstacle}") from None
        if effort.with_servers:
            terminal.warn(f"only lone layers are measured, and no server: {obstacle}")
        return replace(question, weight_bytes=whole_model(checkpoint, share).weight_bytes)
    alternatives = _attention(share, effort.traffic, "fp8")
    alternatives += [] if share.is_quantised else _requantised(share, effort)
    files, size = truncation.files_of(served), whole_model(served, served.on_one_gpu()).weight_bytes
    return replace(question, alternatives=alternatives, files=files, weight_bytes=size)


def _requantised(share: ModelShard, effort: Effort) -> Iterator[AskedLayer]:
    """Give a BF16 model's layers in each format that they can all be measured in."""
    catalog, settings = load_engines(), _routing_only([])
    yield from (_asked(x, settings, "bf16-gemm") for x in share.layers if x.kind == "dense")
    for format in catalog.compared:
        group = _INT4_GROUP if format == "int4" else None
        layers = [
            _asked(replace(x, format=format, group_size=group), settings) for x in share.layers
        ]
        is_slow = any(format in catalog.slow_to_compare[layer.kind] for layer in layers)
        if all(layer.op for layer in layers) and (effort.with_slow or not is_slow):
            yield from layers


def _with_fusion(question: AdviceRequest, share: ModelShard, settings: Settings) -> AdviceRequest:
    """Add the experts with the shared one. The engine then says which of the two it runs."""
    experts = [layer for layer in share.layers if layer.kind == "moe"]
    layer = share.with_shared_expert(experts[0]) if len(experts) == 1 else None
    if not (layer and layer.format in _FUSED_FORMATS and layer.experts == _FUSED_EXPERTS):
        return question
    fused = _asked(layer, settings)
    if fused.op is None:
        return question
    layers = [
        replace(x, fusion="apart") if x.kind == "moe" or x.name.startswith(SHARED_EXPERT) else x
        for x in question.layers
    ]
    fused = replace(fused, fusion="fused", case=fused.case | {"routing": SHARED})
    return replace(question, layers=[*layers, fused])


def _asked(layer: Layer, settings: Settings, op: str | None = None) -> AskedLayer:
    """Give a layer as the request holds it, with its operation and case if it can be measured.

    Advice is only for a layer that is measured just as the checkpoint has it.
    """
    asked = AskedLayer(name=layer.name, kind=layer.kind, format=layer.format, count=layer.count)
    asked = replace(asked, may_be_folded=layer.name.startswith(_FOLDED))
    op = op or load_engines().operations[layer.kind].get(layer.format)
    if op is None or layer.weight_only or layer.dynamic_scales:
        return asked
    operation = describe(op)
    has_activation = layer.activation in (None, *operation.fields.get("activation", ()))
    shape = layer_shape(operation, layer, 1)
    if not (shape and has_activation):
        return asked
    given = {"format": layer.format} | layer.fields
    given |= {name: values[0] for name, values in settings.values.items()}
    fields = {name: given.get(name, values[0]) for name, values in operation.fields.items()}
    sizes = {axis: shape[axis] for axis in operation.axes[1:]}
    return replace(asked, op=op, case=sizes | (operation.normalised(fields) or {}))


def _suites_by_op() -> dict[str, str]:
    return {op: name for name, suite in load_suites().items() for op in suite.ops}


def _cells(env: str, engine: EngineSpec, question: AdviceRequest) -> Iterator[Cell]:
    suites = _suites_by_op()
    question = question if engine.fuses_shared else question.as_served(is_fused=False)
    for flag in engine.flags:
        rivals = [b for b in flag.rivals(question) if question.with_slow or not b.is_slow]
        for layer, tokens in itertools.product(flag.covered(question), question.steps):
            for backend in (flag.default, *rivals):
                op = backend.op_for(layer)
                impl = backend.impls[op]
                yield Cell(env=env, suite=suites[op], op=op, case=layer.at(tokens), impl=impl)


def _alternative_cells(env: str, engine: EngineSpec, question: AdviceRequest) -> Iterator[Cell]:
    suites = _suites_by_op()
    runs = {layer.format for layer in question.alternatives if layer.kind != "attention"}
    runs -= {layer.format for layer in question.alternatives if not engine.default_for(layer)}
    for layer, tokens in itertools.product(question.alternatives, question.sample_steps):
        is_wanted = layer.kind == "attention" or (layer.format in runs and runs != {"bf16"})
        if is_wanted and layer.op and (backend := engine.default_for(layer)):
            role: Role = "contender" if layer.op in suites else "yardstick"
            suite, impl = suites.get(layer.op, "w8a8-gemm"), backend.impls[layer.op]
            yield Cell(
                env=env, suite=suite, op=layer.op, case=layer.at(tokens), impl=impl, role=role
            )


def _require_a_choice(cells: dict[str, list[Cell]], share: ModelShard, *, is_named: bool) -> None:
    """Refuse a model for which no flag can be measured. An engine that was not named is emptied."""
    measured = {name for suite in load_suites().values() for name in suite.weight_formats}
    formats = dict.fromkeys(layer.format for layer in share.layers)
    is_known = formats.keys() <= {*measured, "bf16"}
    # Attention alone says nothing of a format that the engines may not even load.
    idle = [env for env, own in cells.items() if all(x.op == "attention" for x in own)]
    idle = [env for env in idle if not (cells[env] and is_known)]
    if not idle:
        return
    lack = (
        f"there is no advice in {' or '.join(idle)} for {share.name}, "
        f"whose layers are in {', '.join(formats)}"
    )
    if is_named or len(idle) == len(cells):
        flags = "serve it with the default flags" if is_known else "the engines may not load it"
        raise UsageError(f"{lack}; {flags}")
    terminal.warn(lack)
    cells.update({env: [] for env in idle})


def _require_planned(
    globs: list[str],
    cells: dict[str, list[Cell]],
    engines: dict[str, EngineSpec],
    question: AdviceRequest,
) -> None:
    planned = {cell.impl for own in cells.values() for cell in own}
    with_slow = replace(question, with_slow=True)
    for glob in (glob for glob in globs if not any(matches(impl, [glob]) for impl in planned)):
        possible = (cell for env in cells for cell in _cells(env, engines[env], with_slow))
        if any(matches(cell.impl, [glob]) for cell in possible):
            raise UsageError(f"--impl {glob!r} is slow to compile, so add --slow")
    require_matches(globs, planned)


def _require_sharing(env: str, engine: EngineSpec, question: AdviceRequest) -> None:
    if not engine.ep_takes_size and question.ep_size not in (1, question.tp_size):
        raise UsageError(
            f"{env} shares the experts among all {question.tp_size} GPUs of TP, or not at all; "
            "change --ep-sizes, or name another engine"
        )
