"""Write a model that has no weights: its config, and a tokenizer that is made up."""

import json
import os
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_letters
from typing import Any

# What a family's checkpoints state and the engines read, but transformers has no default for.
_UNSTATED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"moe_layer_freq": 1, "scoring_func": "softmax", "n_group": 1, "topk_group": 1},
    "deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "minimax_m2": {
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
    },
}
_END, _TOKENIZER = "<|endoftext|>", "tokenizer.json"


def write_model(files: dict[str, str], folder: Path) -> int:
    """Write it into a folder that other commands may share, and give its vocabulary's size."""
    if not (folder / _TOKENIZER).exists():  # Importing transformers takes seconds.
        _write(files, folder)
    return len(json.loads((folder / _TOKENIZER).read_bytes())["model"]["vocab"])


def _write(files: dict[str, str], folder: Path) -> None:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = json.loads(files["config.json"])
    if "architectures" not in config:  # A built-in model has its sizes alone.
        config = AutoConfig.for_model(**config).to_dict() | {
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
            "dtype": "bfloat16",
            **_UNSTATED.get(config["model_type"], {}),
        }
        # Qwen's checkpoints name each router, which vLLM would otherwise quantise.
        if config["model_type"] == "qwen3_moe" and (stated := config.get("quantization_config")):
            blocks = range(config["num_hidden_layers"])
            stated["modules_to_not_convert"] = [f"model.layers.{i}.mlp.gate" for i in blocks]
    size: int = (config.get("text_config") or config).get("vocab_size") or (
        AutoConfig.for_model(**config).get_text_config().vocab_size
    )
    made = {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END},
        _TOKENIZER: _tokenizer(size),  # Last, since it shows that the folder is whole.
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (files | {name: json.dumps(x) for name, x in made.items()}).items():
        draft = folder / f".{os.urandom(8).hex()}"
        draft.write_text(text, encoding="utf-8")
        draft.replace(folder / name)


def _tokenizer(size: int) -> dict[str, Any]:
    """Give each token a word, so that the server turns its output into text as it usually does.

    A word is read back as its own token, so a client that sends text reaches every expert too.
    """
    letters = map(chr, range(ord("!"), ord("~") + 1))
    spaced = ("Ġ" + "".join(word) for word in product(ascii_letters, repeat=4))
    words = islice(chain([_END, *letters, "Ġ"], spaced), size)
    vocabulary = {word: number for number, word in enumerate(words)}
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": True},
    }
