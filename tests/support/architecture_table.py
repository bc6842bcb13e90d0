"""Write architectures.json: each decoder that is read as transformers builds it."""

import contextlib
import dataclasses
import inspect
import json
import re
import sys
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import architectures
from narrowbench.matrix.catalog.models.blocks import block, count_blocks
from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.module_names import ModuleNames
from narrowbench.matrix.catalog.models.parts import Linear, Split
from narrowbench.matrix.catalog.models.stray_fields import SIZING
from tests.support import ROOT
from tests.support import transformers_models as built

CAUSAL = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_CLASSES = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | CAUSAL
_READERS = (
    "attention",
    "attention_layers",
    "blocks",
    "config",
    "feed_forward",
    "layers",
    "recurrent",
)
_OTHER_SENSES = re.compile(r"vis(ion|ual)|vit|audio|sam_|vq|mtp|projector|connector|encoder")
# Their defaults have the right shapes. But Dory runs some blocks twice, other fields decide
# Falcon's number of KV heads, and some of Mllama's blocks attend to an image.
_MISREAD = {"dory", "falcon", "mllama_text_model"}
# Many types' code names these without sizing a weight by them.
_OFTEN_IGNORED = {"head_dim": 96, "num_key_value_heads": 1}
_GATE = re.compile(r"(mlp|feed_forward|experts)\.(gate_proj|gate_up_proj|w3|input_linear)")


def decoder_types():
    """Give the type of the decoder in each model that has one inside it."""
    found = {}
    for kind in sorted(_CLASSES):
        with contextlib.suppress(Exception):  # It has no defaults, or needs another package.
            if "text_config" in CONFIG_MAPPING[kind].sub_configs:
                found[kind] = CONFIG_MAPPING[kind]().text_config.model_type
    return {kind: decoder for kind, decoder in found.items() if kind != decoder}


def table():
    decoders, types = decoder_types(), {}
    text = "".join((ROOT / f"matrix/catalog/models/{x}.py").read_text() for x in _READERS)
    wanted = {prefix + word for word in re.findall(r'"(\w+)"', text) for prefix in ("", "swa_")}
    # They size the embeddings and the head.
    wanted |= {"vocab_size", "vocab_size_per_layer_input", "tie_word_embeddings"}
    for kind in sorted({*CAUSAL, *decoders.values()} - decoders.keys() - _MISREAD):
        try:
            model = built.build(built.least_config(kind))
        except Exception:  # transformers cannot build every model from its own defaults.
            continue
        module = type(model.config).__module__
        outer = [
            x for x, y in decoders.items() if (y, CONFIG_MAPPING[x].__module__) == (kind, module)
        ]
        if (entry := _entry(model, wanted, outer)) and _is_read_rightly(kind, entry, model):
            types[kind] = entry
    return {"decoders": {k: v for k, v in decoders.items() if v in types}, "types": types}


def text():
    """Give the table, with one line for each type."""
    tables = (
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(f"{json.dumps(kind)}: {json.dumps(value)}" for kind, value in part.items())
        + "\n}"
        for name, part in table().items()
    )
    return "{" + ",\n".join(tables) + "}\n"


def _entry(model, wanted, outer):
    config, weights = type(model.config), built.matrices(model)
    if not weights:
        return None
    classes = [config.__name__, *map(_CLASSES.get, outer)]
    classes += [_CLASSES[config.model_type]] if config.model_type in _CLASSES else []
    sizing = {x for x in _fields(model) if x in wanted or (SIZING.search(x) and x[0] != "_")}
    sizing -= {x for x in sizing & _OFTEN_IGNORED.keys() if _is_ignored(x, model, weights)}
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(config)
        if field.name in wanted & sizing and isinstance(field.default, int | float | str)
    }
    # Mistral's code names that list, but gives every block the window unless a config has one.
    if {"layer_types", "sliding_window"} <= sizing and not hasattr(model.config, "layer_types"):
        defaults["has_uniform_window"] = True
    namings = [_naming(model.state_dict()), _naming(built.stored_weights(model))]
    namings += [(namings[0][0], _naming(x)[1]) for x in map(_stored_inside, outer) if x]
    return {
        "classes": " ".join(dict.fromkeys(map(architectures.class_stem, classes))),
        "fields": " ".join(sorted(sizing)),
        "synonyms": {k: v for k, v in config.attribute_map.items() if {k, v} <= wanted},
        "defaults": defaults | {"gated_mlp": any(map(_GATE.search, weights))},
        "namings": [list(naming) for naming in dict.fromkeys(namings)],
    }


def _is_ignored(field, model, weights):
    value = _OFTEN_IGNORED[field]
    value += vars(model.config).get(field) == value
    try:
        fields = built.least_config(model.config.model_type) | {field: value}
        return built.block_weights(fields) == weights
    except Exception:  # The value does not fit the others, so it is read.
        return False


def _stored_inside(kind):
    """Give a multimodal model's tensors. Its checkpoints may rename those of its decoder."""
    config = CONFIG_MAPPING[kind]()
    try:
        with torch.device("meta"), built.no_init_weights():
            model = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)](config)
    except Exception:  # Its defaults do not fit together, or it needs another package.
        return []
    return [
        x
        for x in built.stored_weights(model)
        if built.IN_BLOCK.match(x) and not _OTHER_SENSES.search(x)
    ]


def _fields(model):
    """Find the fields that a config declares, and those that its code or its model's looks up."""
    config = type(model.config)
    own, modeling = map(inspect.getsource, (config, sys.modules[type(model).__module__]))
    return {
        *(field.name for field in dataclasses.fields(config)),
        *config.attribute_map,
        *re.findall(r'"(\w+)"', re.sub(r'(?s)""".*?"""', "", own)),
        *re.findall(r'config(?:\.|, ")(\w+)', modeling),
        *vars(model.config),
    }


def _naming(tensors):
    found = [x for x in map(built.IN_BLOCK.match, tensors) if x and "_embed." not in x[1]]
    modules = {re.sub(r"\.\d+\.", ".0.", x[3]).removesuffix(".weight") for x in found}
    kept = (x for x in modules if not re.search(r"norm|bias|conv1d", x))
    # A decoder that is built with no head lacks the first step of its path.
    root = {"layers": "model.layers", "h": "transformer.h"}.get(found[0][1], found[0][1])
    return root, " ".join(sorted(kept))


def _is_read_rightly(kind, entry, model):
    """Tell whether its layers have the model's shapes, and each module's real name is known."""
    tables = {"decoders": {}, "types": {kind: entry}}, architectures.tables()[1]
    fields = built.saved_config(built.least_config(kind))
    with mock.patch.object(architectures, "tables", return_value=tables):
        architecture = architectures.of_type(kind)
        try:
            share = Checkpoint(kind, kind, fields).on_one_gpu()
        except UsageError:
            return False
    config, names = Config(kind, fields, architecture.defaults), ModuleNames(architecture, [])
    parts = (x for i in range(count_blocks(config)) for x in block(config, i, Split(kind, 1, 1)))
    modules = {(x.parent, name) for x in parts if isinstance(x, Linear) for name in x.rows}
    is_named = all(names.real_paths(*module) for module in modules)
    return is_named and not built.differences(share, built.matrices(model))


if __name__ == "__main__":
    (ROOT / "matrix/catalog/models/architectures.json").write_text(text())
