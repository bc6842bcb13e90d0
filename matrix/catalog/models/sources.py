"""Fetch a checkpoint's config files: from a file, a folder or Hugging Face."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.user_files import parse_json, read_text
from narrowbench.matrix.catalog.models.config import nested_configs
from narrowbench.matrix.catalog.models.hub import Repository
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.quantisation import SIDE_FILES, stated_in

_CONFIG, _ADAPTER, _TOKENIZER = "config.json", "adapter_config.json", "tokenizer_config.json"


def from_path(path: Path) -> Checkpoint:
    """Read a file, or the folder that holds it."""
    file = path / _CONFIG if path.is_dir() else path

    def beside(name: str) -> Path | None:
        # Beside X_config.json it is X_hf_quant_config.json.
        other = file.with_name(file.name[: -len(_CONFIG)] + name)
        return other if file.name.lower().endswith(_CONFIG) and other.exists() else None

    found = file if file.exists() else beside(_ADAPTER) or file
    return _checkpoint(_name_of(file), str(found), found, beside)


def is_hub_name(text: str) -> bool:
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", text) and ".." not in text
    return bool(is_name) and not text.lower().endswith(".json")


@functools.cache
def from_hub(text: str) -> Checkpoint:
    """Read a model on Hugging Face. A branch, tag or commit may follow its name, after an @."""
    repository = Repository(text)
    file = repository.fetch(_CONFIG) or repository.fetch(_ADAPTER) or repository.require(_CONFIG)
    revision = text.partition("@")[2] or None
    return replace(_checkpoint(text, text, file, repository.fetch), revision=revision)


def _checkpoint(
    name: str, place: str, file: Path, beside: Callable[[str], Path | None]
) -> Checkpoint:
    config = _json(file)
    if isinstance(config, dict) and "peft_type" in config:
        base = str(config.get("base_model_name_or_path"))[:200]
        raise UsageError(
            f"{place} is a {str(config['peft_type'])[:20]} adapter, which has no layers of its "
            f"own; name its base model, {base}"
        )
    checkpoint = Checkpoint(name, place, config)
    is_stated = stated_in(nested_configs(config, place))
    if "auto_map" in config and (found := beside(_TOKENIZER)):
        tokenizer = _json(found)
        has_code = isinstance(tokenizer, dict) and "auto_map" in tokenizer
        checkpoint = replace(checkpoint, has_own_tokenizer=has_code)
    for side in () if is_stated else SIDE_FILES:
        if found := beside(side):
            return replace(checkpoint, side_files={side: _json(found)})
    return checkpoint


def _json(file: Path) -> Any:
    return parse_json(read_text(file), file)


def _name_of(file: Path) -> str:
    """Name a model after its config file or its folder, since results never hold its path."""
    folder = file.absolute().parent.resolve()
    if file.name.lower() != _CONFIG:
        return scrub(file.stem)
    if folder.parent.name == "snapshots":  # Hugging Face's cache.
        return scrub(folder.parents[1].name.removeprefix("models--").replace("--", "/"))
    return scrub(folder.name)
