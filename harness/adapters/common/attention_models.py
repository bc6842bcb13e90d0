"""A model of one block that has a given attention layer. Engines plan attention from its config."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.operations.attention_reference import MLA_HEAD, AttentionInputs
from narrowbench.harness.records.cells import UnmetNeedError

# What a server allows by default. Larger steps raise them in these units.
_CONTEXT, _SEQUENCES = 1 << 17, 256


def refuse_mla_prefill(inputs: AttentionInputs) -> None:
    if inputs.layer.latent and not inputs.is_decode:
        raise UnmetNeedError("needs q to be 1 for MLA, whose prefill is not absorbed")


def most_sequences(inputs: AttentionInputs) -> int:
    return round_up(len(inputs.lengths), _SEQUENCES)


def model_folder(inputs: AttentionInputs) -> str:
    """Give a folder with the config of the family that is known for such a layer."""
    layer, size = inputs.layer, inputs.head_dim
    fields: dict[str, Any] = {
        "num_hidden_layers": 1,
        "hidden_size": layer.heads * 128,
        "num_attention_heads": layer.heads,
        "max_position_embeddings": round_up(inputs.sequences.keys.shape[1], _CONTEXT),
        "dtype": "bfloat16",
    }
    heads = {"num_key_value_heads": inputs.kv_heads, "head_dim": size}
    if layer.latent:
        own = {"kv_lora_rank": layer.latent, "qk_rope_head_dim": size - layer.latent}
        fields |= own | {"num_key_value_heads": layer.heads, "model_type": "deepseek_v3"}
        fields |= {"qk_nope_head_dim": MLA_HEAD, "v_head_dim": MLA_HEAD, "q_lora_rank": 1536}
        fields["architectures"] = ["DeepseekV3ForCausalLM"]
    elif layer.sinks is not None:
        kind = "sliding_attention" if layer.window else "full_attention"
        fields |= heads | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
        fields |= {"layer_types": [kind], "sliding_window": layer.window or 128}
    else:
        fields |= heads | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    return _written(json.dumps(fields))


@functools.cache
def _written(config: str) -> str:
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(config, encoding="utf-8")
    return str(folder)
