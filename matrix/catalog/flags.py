"""The serving engines, and the flags that choose their kernels."""

import functools

from packaging.version import InvalidVersion, Version

from narrowbench.matrix.base import paths
from narrowbench.matrix.catalog.toml_files import OperationName, TomlTable, load_table
from narrowbench.matrix.catalog.vendors import Environment
from narrowbench.reports.analysis.advice.engines import Engine


class Flags(TomlTable):
    operations: dict[str, dict[str, OperationName]]  # By a layer's kind, then by its format.
    engines: dict[str, Engine]  # By vendor.

    def engine_of(self, env: Environment) -> Engine | None:
        """None for a library that is no engine, and for a release that is too old."""
        engine = self.engines.get(env.vendor)
        try:
            return engine if engine and Version(env.version) >= Version(engine.oldest) else None
        except InvalidVersion:
            return engine  # A user's own pin may have any name.


@functools.cache
def load_flags() -> Flags:
    return load_table(Flags, paths.MATRIX / "flags.toml")
