"""SGLang's attention layer, under each value of --attention-backend and --kv-cache-dtype."""

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from narrowbench.harness.adapters import (
    BackendOptions,
    Prepared,
    require_8_bit_tensor_cores,
    version_of,
)
from narrowbench.harness.adapters.common import attention_models, layer_building
from narrowbench.harness.adapters.flashinfer import releases as flashinfer
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.adapters.sglang.engine import ENGINE
from narrowbench.harness.operations.attention_reference import PAGE, AttentionInputs
from narrowbench.harness.records.cells import UnmetNeedError

SLOW_IMPORTS = ("sglang.srt.model_executor.model_runner",)
_KV_DTYPES = {"bf16": "auto", "fp8": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2"}
_COPIES = "copies the new keys and values inside the timed call, since it scales them in place"


def attention_layer(backend: BackendOptions, inputs: AttentionInputs) -> Prepared:
    startup.require_release()
    attention_models.refuse_mla_prefill(inputs)
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    value = None if backend.is_default else backend.value
    kv_dtype = _KV_DTYPES[inputs.layer.kv_format]
    with mock.patch.dict(os.environ, ENGINE.variables), layer_building.refusals():
        arguments = _arguments(attention_models.model_folder(inputs), value, kv_dtype)
        with startup.published(arguments, inputs.q):
            runner = _runner(arguments, inputs)
            names = model_runner.resolve_attention_backend_strs(model_runner=runner)
            runner.prefill_attention_backend_str = names.prefill
            runner.decode_attention_backend_str = names.decode
            name = names.decode if inputs.is_decode else names.prefill
            backend.require_kernel(name)
            if name == "triton" and inputs.layer.kv_format == "fp8":
                require_8_bit_tensor_cores("fp8")  # Before them, Triton has no E4M3.
            # On other GPUs, they compile their kernels.
            if name.startswith("trtllm") and torch.cuda.get_device_capability()[0] == 10:
                flashinfer.provide_cubins()
            kernel = model_runner.get_attention_backend(model_runner=runner)
    layer, context = _layer(inputs), ForwardContext(attn_backend=kernel)
    runner.model.attention = layer
    step, call = _Step(runner, kernel, inputs), _call(layer, inputs, name)

    def plan() -> None:
        with forward_context(context):
            step.plan()

    def run() -> Tensor:
        with forward_context(context):
            return call(step.batch).flatten(1)

    def captured() -> Tensor:
        with forward_context(context):
            kernel.init_forward_metadata_in_graph(step.batch)
        return run()

    for slots, keys, values in inputs.sequences.history():
        scales = () if inputs.layer.latent else (layer.k_scale, layer.v_scale)
        runner.token_to_kv_pool.set_kv_buffer(layer, slots, keys.clone(), values.clone(), *scales)
    plan()
    with layer_building.refusals():  # Some come only with a server's first step.
        run()
    return Prepared(
        run,
        library=version_of("sglang"),
        notes=() if layer.k_scale is None else (_COPIES,),
        dispatched=name,
        plan=plan,
        captured=captured if inputs.is_decode else None,
    )


@functools.cache
def _arguments(model: str, backend: str | None, kv_dtype: str) -> Any:
    """Have the server settle its backend and its page size."""
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(
        model_path=model,
        skip_tokenizer_init=True,
        load_format="dummy",
        attention_backend=backend,
        kv_cache_dtype=kv_dtype,
        disable_hybrid_swa_memory=True,
    )
    arguments.resolve_once()
    return arguments


def _runner(arguments: Any, inputs: AttentionInputs) -> Any:
    """Give as much of a model runner as a backend reads: its config, and its pools."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    own, device = inputs.layer, inputs.q.device.type
    page_size = runtime_context.get_schedule().page_size or 1
    if PAGE % page_size:
        raise UnmetNeedError(f"needs pages of {page_size} tokens")
    runner = ModelRunner.__new__(ModelRunner)
    vars(runner).update(
        server_args=arguments,
        model_config=ModelConfig.from_server_args(arguments),
        model=torch.nn.Module(),
        device=device,
        gpu_id=0,
        dtype=inputs.q.dtype,
        page_size=page_size,
        max_running_requests=attention_models.most_sequences(inputs),
        sliding_window_size=own.window - 1 if own.window else None,
        use_mla_backend=bool(own.latent),
        spec_algorithm=SpeculativeAlgorithm.NONE,
        **dict.fromkeys(("is_draft_worker", "is_hybrid_swa", "init_new_workspace"), False),
        **dict.fromkeys(
            ("draft_attention_backend", "attention_chunk_size", "hisparse_coordinator")
        ),
    )
    runner.configure_kv_cache_dtype()
    shared = {"device": device, "enable_memory_saver": False}
    runner.req_to_token_pool = memory_pool.ReqToTokenPool(
        size=runner.max_running_requests, max_context_len=runner.model_config.context_len, **shared
    )
    slots = inputs.sequences.page_count * PAGE
    shared |= {
        "size": slots,
        "page_size": page_size,
        "dtype": runner.kv_cache_dtype,
        "layer_num": 1,
    }
    if own.latent:
        sizes = {"kv_lora_rank": own.latent, "qk_rope_head_dim": inputs.head_dim - own.latent}
        pool = memory_pool.MLATokenToKVPool(**sizes, **shared)
    else:
        sizes = {"head_num": inputs.kv_heads, "head_dim": inputs.head_dim}
        pool = memory_pool.MHATokenToKVPool(**sizes, **shared, enable_alt_stream=False)
    runner.token_to_kv_pool, runner.max_total_num_tokens = pool, slots
    runner.token_to_kv_pool_allocator = SimpleNamespace(
        page_size=page_size, get_kvcache=lambda: pool
    )
    runner.init_kv_index_translator()
    return runner


def _layer(inputs: AttentionInputs) -> Any:
    from sglang.srt.layers.radix_attention import RadixAttention

    own = inputs.layer
    layer = RadixAttention(
        own.heads,
        inputs.head_dim,
        inputs.softmax_scale,
        inputs.kv_heads,
        layer_id=0,
        v_head_dim=own.latent or -1,
        sliding_window_size=own.window - 1,  # Its models count the earlier tokens alone.
    )
    if own.scales != (1, 1):  # As for a checkpoint that has scales.
        if own.latent:
            raise UnmetNeedError("needs a scale of 1 for MLA")
        for name, value in zip(("k_scale", "v_scale"), own.scales, strict=True):
            setattr(layer, name, inputs.q.new_tensor(value, dtype=torch.float32))
            setattr(layer, f"{name}_float", value)
    return layer


class _Step:
    """Plans a prefill as an eager step, and a decode as the replay of a CUDA graph."""

    def __init__(self, runner: Any, kernel: Any, inputs: AttentionInputs) -> None:
        self._runner, self._kernel, self._inputs = runner, kernel, inputs
        self._rows = torch.arange(len(inputs.lengths), device=inputs.q.device)
        self._lengths, self._slots = inputs.lengths.long(), inputs.new_slots()
        self.batch: Any = None

    def plan(self) -> None:
        kernel, count = self._kernel, len(self._rows)
        if not self._inputs.is_decode:
            self.batch = self._batch(self._inputs.lengths)
            kernel.init_forward_metadata(self.batch)
            return
        if self.batch is None:
            kernel.init_cuda_graph_state(count, count)
            filled = torch.full_like(self._lengths, kernel.get_cuda_graph_seq_len_fill_value())
            kernel.init_forward_metadata_out_graph(self._batch(filled), in_capture=True)
        self.batch = self._batch(self._inputs.lengths)
        kernel.init_forward_metadata_out_graph(self.batch)
        kernel.init_forward_metadata_in_graph(self.batch)

    def _batch(self, own_lengths: Tensor) -> Any:
        """Describe the step, in tensors whose addresses a CUDA graph can keep."""
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

        inputs, count, new = self._inputs, len(self._rows), self._inputs.new_tokens
        lengths, slots = self._lengths.copy_(own_lengths), inputs.page_table_of(1)
        self._runner.req_to_token_pool.req_to_token[:count, : slots.shape[1]] = slots
        on_host = lengths.cpu()
        positions = (lengths[:, None] + torch.arange(-new, 0, device=lengths.device)).flatten()
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE if inputs.is_decode else ForwardMode.EXTEND,
            batch_size=count,
            input_ids=torch.zeros_like(positions),
            req_pool_indices=self._rows,
            seq_lens=lengths,
            seq_lens_cpu=on_host,
            seq_lens_sum=int(on_host.sum()),
            out_cache_loc=self._slots.copy_(inputs.new_slots()),
            positions=positions,
        )
        self._runner.kv_index_translator.bind_own_plan(batch)
        if not inputs.is_decode:
            batch.extend_prefix_lens = (lengths - new).int()
            batch.extend_prefix_lens_cpu = (on_host - new).tolist()
            batch.extend_seq_lens = torch.full_like(inputs.lengths, new)
            batch.extend_seq_lens_cpu = [new] * count
            batch.extend_start_loc, batch.extend_num_tokens = (self._rows * new).int(), count * new
        return batch


def _call(layer: Any, inputs: AttentionInputs, name: str) -> Callable[[Any], Tensor]:
    """Give the call as the engine's own models make it."""
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    own, q, k, v = inputs.layer, inputs.q, inputs.k, inputs.v
    if latent := own.latent:
        heads, keys = q.unflatten(1, (own.heads, -1)), k[:, None]
        if name not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
            return functools.partial(layer, heads, keys, keys[..., :latent])
        rotary = {"q_rope": heads[..., latent:], "k_rope": keys[..., latent:]}
        return functools.partial(
            layer, heads[..., :latent], keys[..., :latent], keys[..., :latent], **rotary
        )
    assert v is not None
    options = {}
    if own.sinks is not None:
        options["sinks"] = own.sinks.float() if name == "trtllm_mha" else own.sinks
    if layer.k_scale is None:
        return functools.partial(layer, q, k, v, **options)
    return lambda batch: layer(q, k.clone(), v.clone(), batch, **options)
