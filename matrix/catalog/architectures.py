"""The linear layers of a dense decoder, from its Hugging Face `config.json`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowbench.harness.records.results import PlannedModel, Weight
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.limits import MAX_DIMENSION
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.base.user_files import parse_json, read_text

# Each block of these has attention and a gated MLP, and nothing else that multiplies.
_DENSE = ["llama", "mistral", "ministral", "qwen2", "qwen3", "phi3", "olmo2", "granite", "smollm3"]
_DENSE += ["gemma", "gemma2", "gemma3_text"]
# Where a key is absent, these types have a default of their own, which is not guessed here.
_OWN_HEAD_SIZE = ("qwen3", "gemma", "gemma2", "gemma3_text")
_UNGROUPED_BY_DEFAULT = ("llama", "phi3", "olmo2", "granite")


@dataclass(frozen=True)
class Decoder:
    name: str
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int

    def refusal(self, tp_size: int) -> str | None:
        if self.heads % tp_size:
            return f"{tp_size} does not divide the {self.heads} attention heads of {self.name}"
        if self.kv_heads % tp_size and tp_size % self.kv_heads:
            return (
                f"{tp_size} neither divides nor repeats the {self.kv_heads} KV heads of {self.name}"
            )
        if self.intermediate % tp_size:
            return f"{tp_size} does not divide the MLP width {self.intermediate} of {self.name}"
        return None

    def on_one_gpu(self, tp_size: int) -> PlannedModel:
        """As vLLM and SGLang fuse and shard them. With few KV heads, each GPU has a copy of one."""
        if refusal := self.refusal(tp_size):
            raise UsageError(f"--tp-sizes: {refusal}")
        queries, mlp = self.heads // tp_size * self.head_size, self.intermediate // tp_size
        keys = max(1, self.kv_heads // tp_size) * self.head_size
        if max(queries + 2 * keys, 2 * mlp) > MAX_DIMENSION:
            raise UsageError(f"a weight of {self.name} has more than {MAX_DIMENSION} rows")
        weights = [
            Weight(name="qkv", n=queries + 2 * keys, k=self.hidden),
            Weight(name="attention output", n=self.hidden, k=queries),
            Weight(name="gate and up", n=2 * mlp, k=self.hidden),
            Weight(name="down", n=self.hidden, k=mlp),
        ]
        return PlannedModel(name=self.name, tp_size=tp_size, layers=self.blocks, weights=weights)


def read_decoder(path: Path) -> Decoder:
    """Of a file, or of the folder that holds it."""
    file = path / "config.json" if path.is_dir() else path
    config = parse_json(read_text(file), file)
    # A model that also takes images keeps its decoder here.
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    if not isinstance(config, dict) or "model_type" not in config:
        raise UsageError(f"{file} has no model_type, so it is not a Hugging Face config")
    return decoder_of(_name_of(file), config, file)


def decoder_of(name: str, config: dict[str, Any], place: object) -> Decoder:
    kind = config["model_type"]
    if kind not in _DENSE:
        raise UsageError(
            f"{place}: the architecture {str(kind)[:60]!r} is not one of {', '.join(_DENSE)}; "
            "list its shapes with --shapes"
        )

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None:
            raise UsageError(f"{place} has no {key}")
        if isinstance(value, str) and re.fullmatch(r" *[0-9]{1,10} *", value):
            value = int(value)
        if type(value) not in (int, float) or not 0 < value <= MAX_DIMENSION or value % 1:
            raise UsageError(f"{place}: {key} is {str(value)[:40]!r}, not a positive whole number")
        return int(value)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    has_usual_heads = kind not in _OWN_HEAD_SIZE and hidden % heads == 0
    is_ungrouped = kind in _UNGROUPED_BY_DEFAULT or "num_key_value_heads" in config
    return Decoder(
        name=name,
        blocks=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads if is_ungrouped else None),
        head_size=size("head_dim", hidden // heads if has_usual_heads else None),
    )


def _name_of(file: Path) -> str:
    """Results name the model, and never its path."""
    folder = file.absolute().parent.resolve()
    if file.name.lower() != "config.json":
        return scrub(file.stem)
    if folder.parent.name == "snapshots":  # Hugging Face's cache.
        return scrub(folder.parents[1].name.removeprefix("models--").replace("--", "/"))
    return scrub(folder.name)
