"""In decode, SGLang's triton attention sees one token fewer than a model's window has.

python short_window.py. It needs only SGLang, and no GPU.
gpt-oss's window is 128 tokens, counting the new one. SGLang's other backends see 128.
"""

import importlib
from types import SimpleNamespace

import torch

model = importlib.import_module("sglang.srt.models.gpt_oss")
backend = importlib.import_module("sglang.srt.layers.attention.triton_backend")

size = model.get_attention_sliding_window_size(SimpleNamespace(sliding_window=128))
lengths = torch.tensor([100, 128, 1000])  # With the new token, as in a decode step.
# It would look up each token's slot, once their number is settled.
translator = SimpleNamespace(pack_read_stream=lambda *_, **__: True, window_kv_kind=None)
starts, rows = torch.zeros(4, dtype=torch.int32), torch.arange(3)
_, _, seen, _ = backend.update_sliding_window_buffer(
    starts, translator, None, rows, size, lengths, len(lengths)
)
for length, count in zip(lengths.tolist(), seen.tolist(), strict=True):
    print(f"a sequence of {length} tokens attends to {count}, and should to {min(length, 128)}")
