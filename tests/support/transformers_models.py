"""What transformers makes of a config. Run as a module, it prints the table of its defaults."""

import copy
import dataclasses
import importlib
import json
import re
from collections import Counter

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support import ROOT

transformers.logging.set_verbosity_error()


def decoder_types():
    """The type of the decoder in each model that has one inside it."""
    found = {}
    for kind, config in CONFIG_MAPPING.items():
        if "text_config" in config.sub_configs:
            try:
                found[kind] = config().text_config.model_type
            except Exception:  # It has no defaults, or needs another package.
                continue
    return found


def fields_that_are_read():
    sources = (ROOT / "matrix/catalog/checkpoints").glob("*.py")
    words = {word for file in sources for word in re.findall(r'"(\w+)"', file.read_text())}
    return words | {f"swa_{word}" for word in words}


def defaults_table():
    wanted, decoders = fields_that_are_read(), decoder_types()
    generating = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    decoders = {
        k: v
        for k, v in decoders.items()
        if k in {*generating, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} and k != v
    }
    defaults = {}
    for kind in sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *decoders.values()} - decoders.keys()):
        if kind in CONFIG_MAPPING:
            defaults[kind] = {
                field.name: field.default
                for field in dataclasses.fields(CONFIG_MAPPING[kind])
                if field.name in wanted and isinstance(field.default, int | float | str)
            }
    return {"decoders": dict(sorted(decoders.items())), "defaults": defaults}


def defaults_text():
    """One line for each type."""
    tables = (
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(f"{json.dumps(kind)}: {json.dumps(value)}" for kind, value in table.items())
        + "\n}"
        for name, table in defaults_table().items()
    )
    return "{" + ",\n".join(tables) + "}\n"


def saved_config(kind):
    return json.loads(CONFIG_MAPPING[kind]().to_json_string(use_diff=False))


def block_weights(fields):
    """The shape of each matrix in the blocks of the model, built on the meta device."""
    fields = copy.deepcopy(fields)
    config = CONFIG_MAPPING[fields.pop("model_type")](**fields)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    classes = [
        item
        for name, item in vars(module).items()
        if name.endswith(("Model", "ForCausalLM")) and "PreTrained" not in name
        if getattr(item, "config_class", None) is type(config)
    ]
    with torch.device("meta"):
        model = min(
            classes, key=lambda item: ("Text" not in item.__name__, "Causal" not in item.__name__)
        )(config)
    return {
        name: tuple(weight.shape)[:: -1 if "GPT2" in type(config).__name__ else 1]
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and re.search(r"(^|\.)(layers?|h|blocks)\.\d+\.", name)
        if not re.search(r"conv1d|bias|norm|image_embed|audio_embed", name)
    }


# The modules that go with each part that may be left out.
LEFT_OUT = {
    "the routers": r"\.(gate|router|shared_expert_gate)(\.|$)",
    "the indexer's head weights": r"indexer\.weights_proj",
    "the sparse attention's indexer": r"indexer",
    "the attention's compressors and indexer": r"compressor|indexer",
    "the attention output's first, batched product": r"o_a_proj",
    "the hyper-connections": r"_hc\.|hc_",
    "the per-layer inputs": r"per_layer",
    "the attention's gate for each head": r"self_attn\.g_proj",
    "the linear attention's gates of low rank": r"\.([fg]_[ab]|b)_proj|A_log",
    "the linear attention or Mamba layers": r"\.mamba\.",
    "the indexer's pooling": r"kpool",
    "AltUp and LAuReL": r"altup|laurel",
    "the layers of the kind 'conv'": r"\.conv\.",
}


def differences(share, weights):
    """Fusing keeps each weight's K, so set the rows for each K against each other."""
    skipped = "|".join(LEFT_OUT[part] for part in share.left_out if part in LEFT_OUT) or "(?!)"
    rows = Counter()
    for name, shape in weights.items():
        if re.search(skipped, name):
            continue
        if len(shape) == 3:
            rows["experts", shape[0]] += shape[1] * shape[2]
        else:
            rows[shape[1]] += shape[0]
    for layer in share.layers:
        if layer.kind == "dense":
            rows[layer.k] -= layer.n * layer.count
        else:
            matrices = 3 if layer.activation in ("silu", "gelu", "gpt-oss") else 2
            rows["experts", layer.experts] -= matrices * layer.n * layer.k * layer.count
    return {key: excess for key, excess in rows.items() if excess}


if __name__ == "__main__":
    print(defaults_text(), end="")
