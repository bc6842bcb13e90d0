"""The serving engines, and the flags that choose their kernels."""

import functools
from typing import Any

from packaging.version import InvalidVersion, Version

from narrowbench.harness.records.results import PlannedEnvironment
from narrowbench.matrix.base import paths
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.environments.vendors import Environment, built_in_vendors
from narrowbench.matrix.catalog.models.features import features_of
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.toml_files import OperationName, TomlTable, parse_table, validate
from narrowbench.reports.analysis.advice.engines import Backend, EngineSpec, Flag

_FILE = paths.MATRIX / "checkpoint_formats.toml"
_SMALL_LLAMA = {"model_type": "llama", "num_hidden_layers": 2}


class Feature(TomlTable):
    text: str
    example: dict[str, Any]  # A quantisation config that has it.
    file: str | None = None  # That holds the example, if config.json does not.

    def checkpoint(self, name: str) -> Checkpoint:
        if self.file:
            return Checkpoint(name, name, _SMALL_LLAMA, {self.file: self.example})
        return Checkpoint(name, name, _SMALL_LLAMA | {"quantization_config": self.example})


class EngineCatalog(TomlTable):
    operations: dict[str, dict[str, OperationName]]  # By a layer's kind, then by its format.
    compared: list[str]
    slow_to_compare: dict[str, list[str]]
    engines: dict[str, EngineSpec]  # By vendor.
    features: dict[str, Feature]

    def tunable(self) -> dict[str, tuple[Flag, Backend]]:
        """Give, by vendor, the backend that reads tile files."""
        return {
            vendor: (flag, backend)
            for vendor, engine in self.engines.items()
            for flag in engine.flags
            for backend in flag.backends
            if backend.is_tunable
        }

    def refusal(self, engine: EngineSpec, checkpoint: Checkpoint) -> str | None:
        """Name what the checkpoint has that the engine does not load."""
        found = (name for name in features_of(checkpoint) if name in engine.refuses)
        return next((self.features[name].text for name in found), None)

    def engine_of(self, env: Environment | PlannedEnvironment) -> EngineSpec | None:
        """Give an environment's engine.

        None for a library that is no engine, and for a release that is too old.
        """
        engine = self.engines.get(env.vendor)
        try:
            return engine if engine and Version(env.version) >= Version(engine.oldest) else None
        except InvalidVersion:
            return engine  # A user's own pin may have any name.


@functools.cache
def load_engines() -> EngineCatalog:
    engines = {
        name: (file.engine.model_extra or {}) | {"flags": [x.as_flag() for x in file.engine.flags]}
        for name, file in built_in_vendors().items()
        if file.engine
    }
    return validate(
        EngineCatalog, parse_table(read_text(_FILE), _FILE) | {"engines": engines}, _FILE
    )
