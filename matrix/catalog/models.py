"""`--models`: the built-in models' weights, or those of a user's own."""

import functools
import os
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from narrowbench.harness.records.results import PlannedModel
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.architectures import Decoder, decoder_of, read_decoder
from narrowbench.matrix.catalog.toml_files import TomlTable, load_table


class Models(TomlTable):
    models: dict[str, list[Annotated[str, StringConstraints(pattern=r"^\d+(\*x\d+|x\d+\*)$")]]]
    configs: dict[str, dict[str, int | str]]


@functools.cache
def load_models() -> Models:
    return load_table(Models, paths.MATRIX / "models.toml")


def default() -> str:
    return next(iter(load_models().models))


def weights(names: list[str], tp_sizes: list[int]) -> list[tuple[int, int]]:
    """Give each (N, K) once. "all" names every built-in model."""
    found = []
    for model in _chosen(names):
        for tp_size in tp_sizes:
            if isinstance(model, Decoder):
                found += [(weight.n, weight.k) for weight in model.on_one_gpu(tp_size).weights]
            else:
                found += [_shard(model, weight, tp_size) for weight in load_models().models[model]]
    return list(dict.fromkeys(found))


def planned(names: list[str], tp_sizes: list[int]) -> list[PlannedModel]:
    """The real layers, to be summed. A built-in list also has cases that no server could run."""
    found = []
    for model in _chosen(names):
        if isinstance(model, Decoder):
            found += [model.on_one_gpu(tp_size) for tp_size in tp_sizes]
        elif config := load_models().configs.get(model):
            decoder = decoder_of(model, config, "models.toml")
            found += [decoder.on_one_gpu(size) for size in tp_sizes if not decoder.refusal(size)]
    return found


def _chosen(names: list[str]) -> list[str | Decoder]:
    known = list(load_models().models)
    chosen: list[str | Decoder] = []
    for name in names:
        found = [model for model in known if name.lower() in model.lower()]
        if name.lower() == "all":
            chosen += known
        elif len(found) == 1:
            chosen += found
        elif name and os.path.exists(path := Path(os.path.expanduser(name))):  # noqa: PTH110, PTH111
            chosen.append(read_decoder(path))
        elif found:
            raise UsageError(f"--models: {name!r} could be any of {', '.join(found)}")
        else:
            raise UsageError(
                f"--models: {name!r} is not one of {', '.join(known)}, nor a file or a folder"
            )
    return chosen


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
