"""The serving engines, and the flags that choose their kernels."""

import functools
from typing import Any

from packaging.version import InvalidVersion, Version

from narrowbench.matrix.base import paths
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.catalog.models.features import features_of
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.toml_files import OperationName, TomlTable, load_table
from narrowbench.reports.analysis.advice.engines import EngineSpec

_SMALL_LLAMA = {"model_type": "llama", "num_hidden_layers": 2}


class Feature(TomlTable):
    text: str
    example: dict[str, Any]  # A quantisation config that has it.
    file: str | None = None  # That holds the example, if config.json does not.

    def checkpoint(self, name: str) -> Checkpoint:
        if self.file:
            return Checkpoint(name, name, _SMALL_LLAMA, {self.file: self.example})
        return Checkpoint(name, name, _SMALL_LLAMA | {"quantization_config": self.example})


class Flags(TomlTable):
    operations: dict[str, dict[str, OperationName]]  # By a layer's kind, then by its format.
    engines: dict[str, EngineSpec]  # By vendor.
    features: dict[str, Feature]

    def refusal(self, engine: EngineSpec, checkpoint: Checkpoint) -> str | None:
        """Name what the checkpoint has that the engine does not load."""
        found = (name for name in features_of(checkpoint) if name in engine.refuses)
        return next((self.features[name].text for name in found), None)

    def engine_of(self, env: Environment) -> EngineSpec | None:
        """None for a library that is no engine, and for a release that is too old."""
        engine = self.engines.get(env.vendor)
        try:
            return engine if engine and Version(env.version) >= Version(engine.oldest) else None
        except InvalidVersion:
            return engine  # A user's own pin may have any name.


@functools.cache
def load_flags() -> Flags:
    return load_table(Flags, paths.MATRIX / "flags.toml")
