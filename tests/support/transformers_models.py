"""What transformers builds from a config, on the meta device."""

import copy
import importlib
import json
import re
from collections import Counter

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

transformers.logging.set_verbosity_error()

IN_BLOCK = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks))\.(\d+)\.(.*)")
_HEADS = {"head_dim": 128, "num_key_value_heads": 8}
# What a type needs besides its defaults, before transformers can build it.
_MISSING = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 8, "moe_topk": 2},
    "hunyuan_vl_text": _HEADS,
    "lfm2_moe": {"layer_types": ["full_attention", "conv"] * 2, "num_hidden_layers": 4},
    "ministral": _HEADS,
    "nemotron": _HEADS,
}


def least_config(kind):
    return {"model_type": kind} | _MISSING.get(kind, {})


def _config(fields):
    fields = copy.deepcopy(fields)
    return CONFIG_MAPPING[fields.pop("model_type")](**fields)


def saved_config(fields):
    return json.loads(_config(fields).to_json_string(use_diff=False)) | {
        "model_type": fields["model_type"]
    }


def model_class(config):
    try:
        module = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    except ModuleNotFoundError:  # It uses another type's code.
        return MODEL_FOR_CAUSAL_LM_MAPPING[config]
    classes = [
        item
        for name, item in vars(module).items()
        if name.endswith(("Model", "ForCausalLM")) and "PreTrained" not in name
        if getattr(item, "config_class", None) is config
    ]
    return min(
        classes, key=lambda item: ("Text" not in item.__name__, "Causal" not in item.__name__)
    )


def build(fields):
    config = _config(fields)
    with torch.device("meta"), no_init_weights():
        return model_class(type(config))(config)


def stored_weights(model):
    """Give the tensors under the names that a checkpoint has, which may not be the model's."""
    return revert_weight_conversion(model, model.state_dict())


def matrices(model, tensors=None):
    """Give the shape of each matrix in the model's blocks."""
    return {
        name: tuple(weight.shape)[:: -1 if "GPT2" in type(model).__name__ else 1]
        for name, weight in (tensors or dict(model.named_parameters())).items()
        if weight.ndim > 1 and IN_BLOCK.match(name)
        if not re.search(r"conv1d|bias|norm|_decay|slope_rate|image_embed|audio_embed", name)
    }


def block_weights(fields):
    return matrices(build(fields))


# The modules that go with each part that may be left out.
LEFT_OUT = {
    "the routers": r"\.(gate|router|shared_expert_gate)(\.|$)",
    "the indexer's head weights": r"indexer\.weights_proj",
    "the sparse attention's indexer": r"indexer",
    "the attention's compressors and indexer": r"compressor|indexer",
    "the attention output's first, batched product": r"o_a_proj|wo_a",
    "the hyper-connections": r"_hc\.|hc_",
    "the per-layer inputs": r"per_layer",
    "the attention's gate for each head": r"self_attn\.g(ate)?_proj",
    "the linear attention's gates of low rank": r"\.([fg]_[ab]|b)_proj|A_log",
    "the linear attention or Mamba layers": r"\.mamba\.",
    "the indexer's pooling": r"kpool",
    "AltUp and LAuReL": r"altup|laurel",
    "the layers of the kind 'conv'": r"\.conv\.",
}


def kept(share, weights):
    """Drop the weights that the share says it leaves out."""
    skipped = "|".join(LEFT_OUT[part] for part in share.left_out if part in LEFT_OUT) or "(?!)"
    return {name: shape for name, shape in weights.items() if not re.search(skipped, name)}


def differences(share, weights):
    """Fusing keeps each weight's K, so set the rows for each K against each other."""
    rows = Counter()
    for shape in filter(all, kept(share, weights).values()):
        if len(shape) == 3:
            rows["experts", shape[0]] += shape[1] * shape[2]
        else:
            rows[shape[1]] += shape[0]
    for layer in share.layers:
        if layer.kind == "dense":
            rows[layer.k] -= layer.n * layer.count
        else:
            each = 2 if re.match("ungated|relu2|xielu", layer.activation) else 3
            rows["experts", layer.experts] -= each * layer.n * layer.k * layer.count
    return {key: excess for key, excess in rows.items() if excess}


def cache_windows(fields):
    """Count the layers that cache keys and values, by their window. 0 is none."""
    layers = transformers.DynamicCache(config=_config(fields)).layers
    return Counter(
        getattr(layer, "sliding_window", 0)
        for layer in layers
        if hasattr(layer, "keys") and type(layer).__name__ != "DummyLayer"
    )
