"""For the contract check: an engine takes a tile by force, and from the files that we write."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters import Prepared
from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles
from narrowbench.harness.adapters.engine import load_engine
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.tiles import FORMATS, Tile
from narrowbench.harness.worker.precompile.forks import compile_variants, missing_variants
from narrowbench.harness.worker.tuning.session import load_files

_TOKENS = 24
_CASE = {"m": _TOKENS, "n": 128, "k": 256, "experts": 8, "top_k": 2}
_TILE = Tile(32, 32, 64, 16, 4, 2)  # No engine's default.
_COMPILE_S = 300

Watching = Callable[[], AbstractContextManager[None]]


def check_tile_files(vendor: str, address: str, watching: Watching) -> list[str]:
    """Check the engine's tile files. `watching` keeps the launches from the absent device."""
    engine, adapter = load_engine(vendor).tiles, adapters.load(address)
    assert engine is not None
    for name in FORMATS:
        case = {**_CASE, "format": name, "routing": "uniform", "ep_size": 1}
        inputs = OPERATIONS["moe"].build(case, torch.device("cpu")).inputs  # type: ignore[arg-type]
        with watching(), mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as folder:
            os.environ.pop(engine.variable, None)
            layer = adapter.prepare(inputs)
            try:
                _check_layer(engine, layer, Path(folder))
            finally:
                engine.forget_files()
    return [f"launches the tile from a file, for {', '.join(FORMATS)}"]


def _check_layer(engine: ExpertTiles, layer: Prepared, folder: Path) -> None:
    wanted = engine.schedule(layer.run).with_tile(_TILE, _TOKENS - 4, _TOKENS + 4)
    forced = engine.forcing(layer, _TILE).run
    _compile_ahead(engine.kernel(), forced)
    _require_tile(engine, forced, "by force")
    load_files(engine, wanted.files(), folder)
    _require_tile(engine, layer.run, f"from {wanted.up_path}")
    if engine.schedule(layer.run) != wanted:
        raise AssertionError(f"with {wanted.up_path}, some token count gets another tile")


def _compile_ahead(kernel: Any, run: Callable[[], Any]) -> None:
    from triton import knobs

    variants, hits = missing_variants(kernel, run), []
    if faults := compile_variants(kernel, variants, 2, _COMPILE_S, lambda: None):
        raise AssertionError(f"a fork could not compile the tile: {next(iter(faults.values()))}")

    def note(*, src: Any, cache_hit: bool, **_: Any) -> None:
        hits.extend([cache_hit] * (src.fn is kernel))

    with mock.patch.object(knobs.compilation, "listener", note):
        run()
    if hits != [True] * len(set(variants)):
        raise AssertionError("what the forks compiled is not what the layer launches")


def _require_tile(engine: ExpertTiles, run: Callable[[], Any], how: str) -> None:
    with engine.watching() as launched:
        run()
    if launched != [_TILE, _TILE]:
        raise AssertionError(f"given {_TILE} {how}, it launches {', '.join(map(str, launched))}")
