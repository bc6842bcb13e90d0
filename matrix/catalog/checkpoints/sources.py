"""Fetch a checkpoint's config files: from a file, a folder or Hugging Face."""

import functools
import re
from pathlib import Path
from typing import Any

from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.user_files import parse_json, read_text
from narrowbench.matrix.catalog.checkpoints.config import nested_configs
from narrowbench.matrix.catalog.checkpoints.hub import Repository
from narrowbench.matrix.catalog.checkpoints.layers import Checkpoint
from narrowbench.matrix.catalog.checkpoints.quantisation import SIDE_FILE, stated_in

_CONFIG = "config.json"


def from_path(path: Path) -> Checkpoint:
    """Of a file, or of the folder that holds it."""
    file = path / _CONFIG if path.is_dir() else path
    config, side = _json(file), None
    # Beside X_config.json it is X_hf_quant_config.json.
    beside = file.with_name(file.name[: -len(_CONFIG)] + SIDE_FILE)
    if _needs_side(config, str(file)) and file.name.lower().endswith(_CONFIG) and beside.exists():
        side = _json(beside)
    return Checkpoint(_name_of(file), str(file), config, side)


def is_hub_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not text.lower().endswith(".json")


@functools.cache
def from_hub(name: str) -> Checkpoint:
    repository = Repository(name)
    config = _json(repository.require(_CONFIG))
    side = repository.fetch(SIDE_FILE) if _needs_side(config, name) else None
    return Checkpoint(name, name, config, side and _json(side))


def _needs_side(config: Any, place: str) -> bool:
    return not stated_in(nested_configs(config, place))


def _json(file: Path) -> Any:
    return parse_json(read_text(file), file)


def _name_of(file: Path) -> str:
    """Results name the model, and never its path."""
    folder = file.absolute().parent.resolve()
    if file.name.lower() != _CONFIG:
        return scrub(file.stem)
    if folder.parent.name == "snapshots":  # Hugging Face's cache.
        return scrub(folder.parents[1].name.removeprefix("models--").replace("--", "/"))
    return scrub(folder.name)
