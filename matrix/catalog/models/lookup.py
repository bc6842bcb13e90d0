"""`--models`: find a model by a built-in name, a path or its name on Hugging Face."""

import contextlib
import difflib
import functools
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, StringConstraints

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.results import PlannedAttention, PlannedModel, Weight
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import sources
from narrowbench.matrix.catalog.models.layers import Checkpoint, Layer, ModelShard
from narrowbench.matrix.catalog.models.parts import SplitError
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.catalog.toml_files import TomlTable, load_table


def _nullable(value: Any) -> Any:
    return None if value == "null" else value


class Models(TomlTable):
    models: dict[str, list[Annotated[str, StringConstraints(pattern=r"^\d+(\*x\d+|x\d+\*)$")]]]
    configs: dict[str, dict[str, Annotated[Any, AfterValidator(_nullable)]]]


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    # Of a model of the upstream sweep. A run takes these in place of its dense layers.
    sweep: list[str] | None = None
    path: Path | None = None  # Of one that is on this machine.

    def swept_weights(self, tp_size: int) -> list[tuple[int, int]]:
        """Give the sweep's weights on one GPU, as (N, K). A TP size only has to divide them."""
        return [_shard(self.checkpoint.name, weight, tp_size) for weight in self.sweep or []]

    def to_measure(self, tp_size: int, ep_size: int) -> ModelShard:
        if not self.sweep:
            return self.checkpoint.on_one_gpu(tp_size, ep_size)
        dense = [
            Layer(name=f"{n}x{k}", kind="dense", n=n, k=k, format="bf16")
            for n, k in self.swept_weights(tp_size)
        ]
        try:
            real = self.checkpoint.on_one_gpu(tp_size, ep_size)
        except SplitError:
            if ep_size > 1 and self.checkpoint.on_one_gpu().has_experts:
                raise
            return replace(self.checkpoint.on_one_gpu(), layers=dense, left_out=[])
        experts = [layer for layer in real.layers if layer.kind == "moe"]
        return replace(real, layers=dense + experts, left_out=[])

    def share(self, tp_size: int, ep_size: int) -> ModelShard | None:
        """Give one GPU's layers, or None where the sweep has cases that no server would run."""
        try:
            share = self.checkpoint.on_one_gpu(tp_size, ep_size)
        except SplitError:
            if self.sweep:
                return None
            raise
        is_real = not self.sweep or self.swept_weights(tp_size) == [
            (x.n, x.k) for x in share.layers
        ]
        return share if is_real else None


@functools.cache
def load_models() -> Models:
    return load_table(Models, paths.MATRIX / "models.toml")


def default() -> str:
    return next(iter(load_models().models))


def read_layers(text: str, tp_size: int = 1, ep_size: int = 1) -> ModelShard:
    """Give one GPU's layers of one model, and what is left out."""
    return find_one(text).checkpoint.on_one_gpu(tp_size, ep_size)


def splits(tp_sizes: list[int], ep_sizes: list[int]) -> list[tuple[int, int]]:
    return list(dict.fromkeys(itertools.product(tp_sizes or [1], ep_sizes or [1])))


def find(names: list[str]) -> list[Model]:
    """Find the named models. The name "all" stands for the models of the upstream sweep."""
    every = list(load_models().models)
    return [find_one(one) for name in names for one in (every if name.lower() == "all" else [name])]


def find_one(text: str) -> Model:
    """Find one model, by a built-in name, a path or its name on Hugging Face.

    The sweep's models come first, so that adding a model never changes what a name means.
    """
    known, wanted = load_models(), text.lower()
    if len(swept := [name for name in known.models if wanted in name.lower()]) == 1:
        return _built_in(swept[0])
    if text and os.path.exists(path := Path(os.path.expanduser(text))):  # noqa: PTH110, PTH111
        return Model(sources.from_path(path), path=path)
    exact = [name for name in known.configs if wanted in (name.lower(), name.lower().split("/")[1])]
    # On Hugging Face, a part of one model's name may be the whole name of another.
    if not exact and sources.is_hub_name(text):
        return Model(sources.from_hub(text))
    found = exact or [name for name in known.configs if wanted in name.lower()]
    if len(found) == 1:
        return _built_in(found[0])
    if found:
        raise UsageError(f"the model {text!r} could be any of {', '.join(found)}")
    if text.startswith(("./", "../", "/", "~")):
        raise UsageError(f"the model {text!r} does not exist; give a config.json or its folder")
    words = set(re.findall("[a-z0-9.]+", wanted))
    if words and (alike := [x for x in known.configs if words <= set(re.split("[-/]", x.lower()))]):
        raise UsageError(f"the model {text!r} is not known; did you mean {' or '.join(alike)}?")
    short = {name.split("/")[1].lower(): name for name in known.configs}
    if close := difflib.get_close_matches(wanted, short, n=1, cutoff=0.8):
        raise UsageError(f"the model {text!r} is not known; did you mean {short[close[0]]}?")
    raise UsageError(
        f"the model {text!r} is not one of {', '.join(known.configs)}, nor a file, a folder or a "
        "Hugging Face name such as Qwen/Qwen3-8B"
    )


def to_measure(names: list[str], tp_sizes: list[int], ep_sizes: list[int]) -> list[ModelShard]:
    """Give one GPU's layers for each model and split. Without names, take the default model."""
    found = find(names or [default()])
    return [model.to_measure(*split) for model in found for split in splits(tp_sizes, ep_sizes)]


def planned(
    names: list[str], tp_sizes: list[int], ep_sizes: list[int] | None = None
) -> list[PlannedModel]:
    """Give the models' real layers, for the report to sum."""
    every = splits(tp_sizes, ep_sizes or [])
    return _as_planned(model.share(*split) for model in find(names) for split in every)


def built_in_among(sizes: set[int | str], tp_sizes: list[int]) -> list[PlannedModel]:
    """Find the sweep's models that may have a weight of these sizes. Reading every one is slow."""
    return _as_planned(
        model.share(tp_size, 1)
        for model in find(["all"])
        for tp_size in tp_sizes
        if any(map(sizes.issuperset, model.swept_weights(tp_size)))
    )


def built_in_with_experts(cases: list[Case], tp_sizes: list[int]) -> list[PlannedModel]:
    """Find the built-in models beyond the sweep whose expert layers are among these cases."""
    if not cases:
        return []
    known, shares = load_models(), []
    sides = {tuple(map(case.get, ("n", "k", "experts", "top_k"))) for case in cases}
    for name in (name for name in known.configs if name not in known.models):
        for tp_size in tp_sizes:
            with contextlib.suppress(SplitError):
                share = _built_in(name).checkpoint.on_one_gpu(tp_size, 1)
                if any((x.served_n, x.k, x.experts, x.top_k) in sides for x in share.layers):
                    shares.append(share)
    return _as_planned(shares)


def _as_planned(shares: Iterable[ModelShard | None]) -> list[PlannedModel]:
    return [
        PlannedModel(
            name=share.name,
            tp_size=share.tp_size,
            ep_size=share.ep_size,
            layers=share.blocks,
            weights=[_weight(layer, share.blocks) for layer in share.layers],
            ops=_ops_by_format(),
            attention=[
                PlannedAttention(count=layer.count, case={**layer.sizes, **layer.fields})
                for layer in ([] if share.attention_left_out else share.attention)
            ],
        )
        for share in shares
        if share
    ]


def _weight(layer: Layer, blocks: int) -> Weight:
    sizes = {"experts": layer.experts or 0, "top_k": layer.top_k or 0}
    return Weight(
        name=layer.name,
        n=layer.served_n,
        k=layer.k,
        count=None if layer.count == blocks else layer.count,
        format=layer.format,
        case=layer.fields | (sizes if layer.experts else {}),
    )


@functools.cache
def _ops_by_format() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for suite in load_suites().values():
        if suite.m and "n" in suite.operation.axes:
            for name in suite.weight_formats:
                found.setdefault(name, []).extend(suite.ops)
    return found


def _built_in(name: str) -> Model:
    known = load_models()
    return Model(Checkpoint(name, "models.toml", known.configs[name]), known.models.get(name))


def _shard(model: str, weight: str, tp_size: int) -> tuple[int, int]:
    sizes = []
    for side, text in zip("KN", weight.split("x"), strict=True):
        size, parts = int(text.rstrip("*")), tp_size if text.endswith("*") else 1
        if size % parts:
            raise UsageError(
                f"--tp-sizes: {tp_size} does not divide {side} = {size} of the "
                f"{weight.replace('*', '')} weight of {model}"
            )
        sizes.append(size // parts)
    return sizes[1], sizes[0]
