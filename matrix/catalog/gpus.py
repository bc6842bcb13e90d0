"""The GPUs that --on can name."""

import re
import tomllib
from typing import NamedTuple

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError


class GpuModel(NamedTuple):
    name: str
    capability: str


def names_by_capability() -> dict[str, list[str]]:
    return tomllib.loads((paths.MATRIX / "catalog/gpus.toml").read_text(encoding="utf-8"))


def find_gpu_model(text: str) -> GpuModel:
    """Find a GPU by its usual name, such as `rtx4090`, or by the one that nvidia-smi prints."""
    models = [GpuModel(name, own) for own, names in names_by_capability().items() for name in names]
    words = words_of(text)
    # What follows the name, such as SXM4-80GB, does not change the capability.
    starts = {"".join(words[: count + 1]) for count in range(len(words))}
    if found := [model for model in models if "".join(words_of(model.name)) in starts]:
        return found[0]
    names = ", ".join(model.name for model in models)
    raise UsageError(
        f"--on: unknown GPU {text!r}. Only NVIDIA's are supported, from Ampere on: {names}"
    )


def words_of(name: str) -> list[str]:
    """Give the words that tell one GPU from another, in lower case."""
    return re.findall("[a-z0-9]+", re.sub("nvidia|geforce|tesla|rtx", "", name.lower()))
