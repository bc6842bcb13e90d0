"""Keep Humming's choice of tiles in its JIT cache. Making it takes seconds for each layer."""

import functools
import hashlib
import importlib
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


@functools.cache
def keep_tile_choices() -> None:
    """Have Humming keep its choices of tiles on disk.

    Call this before an engine builds its first Humming layer.
    """
    if not (find_spec("humming") and (cache := os.environ.get("HUMMING_CACHE_DIR"))):
        return
    tune: Any = importlib.import_module("humming.tune")
    # Other releases lack this function, and every backend's layer is built after this call.
    if (choose := getattr(tune, "_get_heuristics_config", None)) is None:
        return

    @functools.cache
    def kept(*question: Any) -> Any:
        gpu = torch.cuda.get_device_properties(0)
        key = repr((question, gpu.name, gpu.multi_processor_count)).encode()
        file = Path(cache, "tiles", f"{hashlib.sha256(key).hexdigest()}.json")
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # Other processes share the cache, so the file appears whole.
            draft = file.with_suffix(f".{os.urandom(6).hex()}")
            draft.write_text(json.dumps(choose(*question)))
            draft.replace(file)
        return json.loads(file.read_bytes())

    tune._get_heuristics_config = kept
