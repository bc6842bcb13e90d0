"""Save a Hugging Face model's queries, keys and values for one text, as attention sees them.

    pip install transformers
    python examples/capture_attention.py HuggingFaceTB/SmolLM2-135M-Instruct in.txt qkv.safetensors
    narrowbench run vllm --suite attention --set inputs=qkv.safetensors

Each layer gives one matrix. A row is a token: its query heads, its key heads, then its value heads.
The name ends with the sizes, as in `layer_7.heads_9.kv_heads_3.head_dim_64`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def capture(model_name: str, text: str, tokens: int) -> dict[str, Tensor]:
    captured = {}

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        heads, kv_heads, size = q.shape[1], k.shape[1], q.shape[3]
        # narrowbench scales logits by 1 / sqrt(head_dim), so any other factor goes into the query.
        scaled = q * (options.get("scaling") or size**-0.5) * size**0.5
        rows = torch.cat([scaled, k, v], dim=1)[0].transpose(0, 1).flatten(1)
        name = f"layer_{layer.layer_idx}.heads_{heads}.kv_heads_{kv_heads}.head_dim_{size}"
        captured[name] = rows.bfloat16().contiguous()
        return sdpa_attention_forward(layer, q, k, v, *rest, **options)

    AttentionInterface.register("capture", attend)
    model = AutoModelForCausalLM.from_pretrained(model_name, attn_implementation="capture")
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model.base_model(ids[:, :tokens])
    return captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="a text file for the model to read")
    parser.add_argument("out", type=Path, help="a new .safetensors file")
    parser.add_argument("--tokens", type=int, default=2048, help="the most to read (default 2048)")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    text = arguments.text.read_text(encoding="utf-8-sig")
    captured = capture(arguments.model, text, arguments.tokens)
    save_file(captured, arguments.out)
    print(f"{arguments.out}: {len(captured)} layers")


if __name__ == "__main__":
    main()
