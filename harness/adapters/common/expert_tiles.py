"""How each engine's Triton experts take a tile: by force, or from a file."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest import mock

from narrowbench.harness.adapters import Prepared
from narrowbench.harness.records.cells import UnsupportedError
from narrowbench.harness.records.tiles import Entry, Schedule, Tile


class ExpertTiles(ABC):
    variable: str  # It names the folder of the user's own files.

    @abstractmethod
    def kernel(self) -> Any:
        """Give the Triton function that both products launch."""

    @abstractmethod
    def override(self, entry: Entry) -> AbstractContextManager[None]: ...

    @abstractmethod
    def schedule(self, run: Callable[[], Any]) -> Schedule:
        """Call the layer once, and ask the engine what it would choose at every other count."""

    @abstractmethod
    def forget_files(self) -> None: ...

    def forcing(self, prepared: Prepared, tile: Tile | None) -> Prepared:
        if tile is None:
            return prepared
        entry = tile.entry

        def run() -> Any:
            # The engines' own managers would leave the tile in force after an exception.
            override = self.override(entry)
            override.__enter__()
            try:
                return prepared.run()
            finally:
                override.__exit__(None, None, None)

        return replace(prepared, run=run)

    @contextmanager
    def watching(self) -> Iterator[list[Tile]]:
        """Collect the tiles that the kernel is really launched with."""
        kernel, tiles = self.kernel(), list[Tile]()
        kernel.add_pre_run_hook(lambda *args, **kwargs: tiles.append(Tile.of(kwargs)))
        try:
            yield tiles
        finally:
            kernel.pre_run_hooks.pop()


def arguments_given(module: ModuleType, name: str, run: Callable[[], Any]) -> dict[str, Any]:
    """Give the arguments that a layer passes to its engine's lookup, after its own padding."""
    function = getattr(module, name)
    with mock.patch.object(module, name, wraps=function) as spy:
        run()
    if not spy.called:
        raise UnsupportedError("the engine looks up no tile for this layer")
    bound = inspect.signature(function).bind(*spy.call_args.args, **spy.call_args.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
