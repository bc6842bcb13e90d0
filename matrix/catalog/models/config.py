"""A decoder's fields, under whichever name its family gives them, with transformers' defaults."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from narrowbench.harness.records.text import counted
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.size_limits import MAX_DIMENSION
from narrowbench.matrix.catalog.models import architectures
from narrowbench.matrix.catalog.models.architectures import Architecture

Fields = dict[str, Any]

# A model that also takes images or sound keeps its decoder under one of these.
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "num_attention_groups"),
    "head_dim": ("attention_head_dim",),
    "hidden_act": ("hidden_activation", "mlp_hidden_act", "activation_function"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "dense_intermediate_size": ("intermediate_size_mlp",),
    "attn_output_gate": ("attention_output_gate",),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": (
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
    ),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "layer_types": ("layers_block_type",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_head_dim": ("mamba_d_head",),
    "ssm_state_size": ("mamba_d_state",),
    "n_groups": ("mamba_n_groups",),
}


def spellings(key: str) -> tuple[str, ...]:
    return key, *_ALIASES.get(key, ())


@dataclass(frozen=True)
class Config:
    place: str  # What an error calls it.
    given: Fields
    defaults: Fields
    asked: set[str] = field(default_factory=set)  # Every field that a reader has looked for.

    def get(self, key: str) -> Any:
        """Give a field's value, under any of its names.

        A null that is written out is not replaced by a default.
        """
        names = spellings(key)
        self.asked.update(names)
        for fields in (self.given, self.defaults):
            if values := [fields[name] for name in names if name in fields]:
                return next((value for value in values if value is not None), None)
        return None

    def count(self, key: str, default: int = 0) -> int:
        """Read a size that may be zero or absent."""
        value = self.get(key)
        return default if value is None else self.whole(value, key, least=0)

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise self.error(f"it has no {key}")
        return self.whole(value, key)

    def whole(self, value: Any, key: str, least: int = 1) -> int:
        if isinstance(value, str) and re.fullmatch(r" *[0-9]{1,10} *", value):
            value = int(value)
        if type(value) not in (int, float) or not least <= value <= MAX_DIMENSION or value % 1:
            raise self.error(f"{key} is {str(value)[:40]!r}, not a positive whole number")
        return int(value)

    def listed(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if not isinstance(value, list | None):
            raise self.error(f"{key} is {str(value)[:40]!r}, not a list")
        return value

    def of_block(self, key: str, index: int) -> Any:
        """Give one block's entry of a field that lists one for each. None if it is no list."""
        entries = self.get(key)
        if not isinstance(entries, list) or not entries:
            return None
        if index >= len(entries):
            count = counted(len(entries), "entry", "entries")
            raise self.error(f"{key} has only {count}, and so none for some blocks")
        return entries[index]

    def table(self, key: str) -> "Config":
        return self.within(self.get(key), key)

    def within(self, fields: Any, key: str) -> "Config":
        if not isinstance(fields, dict | None):
            raise self.error(f"{key} is {str(fields)[:40]!r}, not an object")
        return Config(f"{self.place}: {key}", fields or {}, {})

    def overridden(self, fields: Fields) -> "Config":
        hidden = {name for key in fields for name in spellings(key)}
        kept = {key: value for key, value in self.given.items() if key not in hidden}
        return replace(self, given=kept | fields)

    def without(self, keys: list[str]) -> "Config":
        return replace(self, given={k: v for k, v in self.given.items() if k not in keys})

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.place}: {cause}")

    def guess(self, cause: str) -> UsageError:
        return self.error(
            f"{cause}, so its layers would be a guess; `run` takes them with --shapes"
        )


def nested_configs(whole: Any, place: str) -> list[Fields]:
    """Give the nested configs, from the outermost to the decoder's own."""
    chain = [whole] if isinstance(whole, dict) else []
    for key in _NESTS:
        if chain and isinstance(chain[-1].get(key), dict):
            chain.append(chain[-1][key])
    if not any("model_type" in fields or "architectures" in fields for fields in chain):
        raise UsageError(f"{place} has no model_type, so it is not a Hugging Face config")
    return chain


def architecture_of(chain: list[Fields], place: str) -> Architecture:
    """Find the decoder's architecture, or refuse. Engines go by the class, so it must agree."""
    config = Config(place, chain[-1], {})
    classes = list(map(str, config.listed("architectures") or []))
    kind = next((str(c["model_type"]) for c in reversed(chain) if c.get("model_type")), None)
    kind = kind or next(filter(None, map(architectures.type_of_class, classes)), None)
    if not (found := architectures.of_type(kind or "")):
        name = f"model_type {kind[:60]!r}" if kind else f"architecture {str(classes)[:60]}"
        raise config.guess(f"its {name} is not one that narrowbench can read")
    for name in classes:
        if architectures.class_stem(name) not in found.classes:
            raise config.guess(f"its architecture {name[:60]!r} is no known class of {kind!r}")
    return found


def decoder_config(chain: list[Fields], place: str) -> Config:
    architecture, given = architecture_of(chain, place), chain[-1]
    synonyms = architecture.synonyms.items()
    others = {key: given[other] for other, key in synonyms if given.get(other) is not None}
    return Config(place, given | others, architecture.defaults)
