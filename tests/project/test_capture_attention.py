"""The example's captured tensors give back the attention of the model that they came from."""

import subprocess
import sys

import pytest
import torch

import narrowbench
from tests.support import ROOT

pytestmark = pytest.mark.slow
TEXT = "a b b a c a b c c a"


@pytest.fixture
def model(tmp_path):
    """Save a small model whose logits have an unusual scale, with a tokeniser of three words."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 256, "intermediate_size": 16, "vocab_size": 3, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_multiplier": 1.0}
    torch.manual_seed(0)
    made = transformers.GraniteForCausalLM(transformers.GraniteConfig(**sizes, **heads))
    made.save_pretrained(tmp_path)
    return made


def test_a_capture_is_the_models_attention_and_can_be_run(model, tmp_path):
    from safetensors.torch import load_file

    text, out = tmp_path / "in.txt", tmp_path / "qkv.safetensors"
    text.write_text(TEXT)
    command = [sys.executable, ROOT / "examples/capture_attention.py", tmp_path, text, out]
    subprocess.run(command, check=True)

    seen = []
    output_layer = model.model.layers[0].self_attn.o_proj
    output_layer.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    model(torch.tensor([["abc".index(word) for word in TEXT.split()]]))
    rows = load_file(out)["layer_0.heads_4.kv_heads_2.head_dim_64"].float()
    q, k, v = rows.view(10, 8, 64).transpose(0, 1).split([4, 2, 2])
    ours = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    assert (ours.transpose(0, 1).flatten(1) - seen[0]).norm() < 0.01 * seen[0].norm()

    run = [sys.executable, "-m", "narrowbench", "run", "torch", "--suite=attention", "--device=cpu"]
    run += [f"--python={sys.executable}", f"--set=inputs={out}", f"--out={tmp_path}/results"]
    subprocess.run(run, cwd=ROOT, check=True)
    frame = narrowbench.load_frame(tmp_path / "results").query("op == 'attention'")
    assert sorted(zip(frame["q"], frame["status"], frame["format_error"] > 0, strict=True)) == [
        (q, "ok", is_fp8) for q in (1, 10) for is_fp8 in (False, True)
    ]
