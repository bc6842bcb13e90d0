"""vLLM's attention layer, under each value of --attention-backend and --kv-cache-dtype."""

import copy
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from narrowbench.harness.adapters import BackendOptions, Prepared, version_of
from narrowbench.harness.adapters.common import attention_models, layer_building
from narrowbench.harness.adapters.flashinfer import releases as flashinfer
from narrowbench.harness.adapters.vllm import startup
from narrowbench.harness.adapters.vllm.engine import ENGINE
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.operations.attention_reference import MLA_HEAD, PAGE, AttentionInputs
from narrowbench.harness.records.cells import UnmetNeedError, UnsupportedError

SLOW_IMPORTS = ("vllm.engine.arg_utils", "vllm.model_executor.layers.attention")
_NAME = "model.layers.0.self_attn.attn"
_OFFLINE = "without FlashInfer's cubins, as in a server with no network; one with them may use XQA"


def attention_layer(backend: BackendOptions, inputs: AttentionInputs) -> Prepared:
    startup.require_release((0, 36))
    attention_models.refuse_mla_prefill(inputs)
    from vllm.forward_context import create_forward_context, override_forward_context
    from vllm.platforms import current_platform

    # vLLM would ask NVIDIA's server whether the cubins can be downloaded.
    vars(importlib.import_module("vllm.utils.flashinfer")).update(
        has_nvidia_artifactory=flashinfer.has_cubins
    )
    with mock.patch.dict(os.environ, ENGINE.variables), layer_building.refusals():
        config = _config(backend, inputs)
        with startup.configured(config, inputs.q):
            layer = _layer(config, inputs)
            name = layer.attn_backend.get_name()
            backend.require_kernel(name)
            notes = _provide_cubins() if name.startswith("FLASHINFER") else ()
            current_platform.update_block_size_for_backend(config)
            spec = _bind_cache(config, layer, inputs)
            builder = layer.attn_backend.get_builder_cls()(spec, [_NAME], config, inputs.q.device)
    # Its decode would run, but no server gets that far.
    if getattr(builder, "q_data_type_prefill", None) == torch.float8_e5m2:
        raise UnsupportedError("vLLM plans a prefill for an E5M2 query, and then gives it E4M3")
    step = create_forward_context({}, config, slot_mapping={})
    buffers = _StepBuffers(inputs, spec.block_size, config.model_config.max_model_len)
    step.slot_mapping = {_NAME: buffers.slots}

    def plan() -> None:
        common = buffers.refill()
        with startup.configured(config, inputs.q):
            step.attn_metadata[_NAME] = builder.build(0, common)

    call = _latent_call(layer, inputs, step) if inputs.layer.latent else _call(layer, inputs)

    def run() -> Tensor:
        with override_forward_context(step):
            return call()

    for slots, keys, values in inputs.sequences.history():
        _write(layer, inputs, slots, keys, values)
    plan()
    with layer_building.refusals():  # Some come only with a server's first step.
        run()
    version = getattr(layer.impl, "vllm_flash_attn_version", None)
    return Prepared(
        run,
        library=version_of("vllm"),
        notes=notes,
        dispatched=f"{name} {version}" if version else name,
        is_newer_ptx=version == 2,
        plan=plan,
        captured=run if inputs.is_decode else None,
    )


def _provide_cubins() -> tuple[str, ...]:
    """Give FlashInfer its cubins, or a note if this GPU can do without them."""
    if flashinfer.has_cubins() or torch.cuda.get_device_capability()[0] == 10:
        flashinfer.provide_cubins()
        return ()
    return (_OFFLINE,)


def _config(backend: BackendOptions, inputs: AttentionInputs) -> Any:
    """Give the server's own config. Each layer gets a copy, since it notes its choices there."""
    kv_format = inputs.layer.kv_format
    shared = _parsed(
        attention_models.model_folder(inputs),
        None if backend.is_default else backend.value,
        "auto" if kv_format == "bf16" else kv_format,
        attention_models.most_sequences(inputs),
        round_up(len(inputs.q), startup.BATCHED_TOKENS),
    )
    config = copy.copy(shared)
    config.cache_config = copy.copy(shared.cache_config)
    config.compilation_config = copy.copy(shared.compilation_config)
    config.compilation_config.static_forward_context = {}
    return config


@functools.cache
def _parsed(model: str, backend: str | None, kv_dtype: str, sequences: int, tokens: int) -> Any:
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(
        model=model,
        skip_tokenizer_init=True,
        load_format="dummy",
        attention_backend=backend,
        kv_cache_dtype=kv_dtype,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        # Decode is planned as for a CUDA graph, which limits how its sums are split.
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    ).create_engine_config()


def _layer(config: Any, inputs: AttentionInputs) -> Any:
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    own, scale = inputs.layer, inputs.softmax_scale
    shared = {"cache_config": config.cache_config, "prefix": _NAME}
    if own.latent:
        kv_b = ColumnParallelLinear(own.latent, 2 * own.heads * MLA_HEAD, bias=False)
        sizes = MLA_HEAD, inputs.head_dim - own.latent, MLA_HEAD
        layer = MLAAttention(own.heads, scale, *sizes, None, own.latent, kv_b, **shared)
    else:
        shared |= {} if own.sinks is None else {"sinks": own.sinks}
        shared |= {"num_kv_heads": inputs.kv_heads, "per_layer_sliding_window": own.window or None}
        layer = Attention(own.heads, inputs.head_dim, scale, **shared)
    layer.process_weights_after_loading()
    for name, value in zip(("_k_scale", "_v_scale"), own.scales, strict=True):
        getattr(layer, name).fill_(value)
        getattr(layer, f"{name}_cpu").fill_(value)
        setattr(layer, f"{name}_float", value)
    return layer


def _bind_cache(config: Any, layer: Any, inputs: AttentionInputs) -> Any:
    """Give the layer a zeroed cache in the layout that its backend wants, and give its spec."""
    from vllm.v1.attention.backends import utils
    from vllm.v1.kv_cache_interface import KVCacheTensor, create_kv_cache_views
    from vllm.v1.worker.utils import customize_attention_spec

    spec = customize_attention_spec(
        layer.attn_backend, layer.get_kv_cache_config(config).spec, _NAME
    )
    if PAGE % spec.block_size:
        raise UnmetNeedError(f"needs pages of {spec.block_size} tokens")
    layouts = [x.name for x in utils.get_supported_kv_cache_layouts([layer.attn_backend])]
    layout = utils.resolve_kv_cache_layout(config, [layouts])
    blocks = inputs.sequences.page_count * PAGE // spec.block_size
    block_bytes = spec.page_size_bytes
    raw = torch.zeros(blocks * block_bytes, dtype=torch.int8, device=inputs.q.device)
    tensor = KVCacheTensor(len(raw), [_NAME], len(raw), block_bytes)
    layer.bind_kv_cache(*create_kv_cache_views(raw, spec, blocks, layout, tensor))
    return spec


class _StepBuffers:
    """A step's lengths, pages and slots, at addresses that a CUDA graph can keep."""

    def __init__(self, inputs: AttentionInputs, block_size: int, longest: int) -> None:
        self._inputs, self._block_size, self._longest = inputs, block_size, longest
        count = len(inputs.lengths)
        self._starts = torch.arange(count + 1, dtype=torch.int32, device="cpu") * inputs.new_tokens
        self._starts_on_gpu = self._starts.to(inputs.q.device)
        self._lengths = inputs.lengths.clone()
        self._table = inputs.lengths.new_zeros(count, longest // block_size)
        self.slots = inputs.new_slots()

    def refill(self) -> Any:
        """Read the inputs as they are now, and give what a backend plans from."""
        from vllm.v1.attention.backend import CommonAttentionMetadata

        inputs, on_host = self._inputs, self._inputs.lengths.cpu()
        table = inputs.page_table_of(self._block_size)
        self._table[:, : table.shape[1]] = table
        self.slots.copy_(inputs.new_slots())
        return CommonAttentionMetadata(
            query_start_loc=self._starts_on_gpu,
            query_start_loc_cpu=self._starts,
            seq_lens=self._lengths.copy_(inputs.lengths),
            seq_lens_cpu_upper_bound=on_host,
            num_reqs=len(on_host),
            num_actual_tokens=len(inputs.q),
            max_query_len=inputs.new_tokens,
            # A graph is captured for the longest context, and some kernels split their sums by it.
            max_seq_len=self._longest if inputs.is_decode else int(on_host.max()),
            block_table_tensor=self._table,
            slot_mapping=self.slots,
            is_prefilling=torch.full_like(on_host, not inputs.is_decode, dtype=torch.bool),
        )


def _write(
    layer: Any, inputs: AttentionInputs, slots: Tensor, keys: Tensor, values: Tensor
) -> None:
    """Write tokens with the backend's own kernel, which alone knows its layout."""
    if latent := inputs.layer.latent:
        parts = keys[:, 0, :latent], keys[..., latent:]
        layer.update_kv_cache(
            *parts, layer.kv_cache, slots, None, layer.kv_cache_dtype, layer._k_scale
        )
    else:
        layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots)


def _call(layer: Any, inputs: AttentionInputs) -> Callable[[], Tensor]:
    return functools.partial(layer, inputs.q, inputs.k, inputs.v)


def _latent_call(layer: Any, inputs: AttentionInputs, step: Any) -> Callable[[], Tensor]:
    """Give the layer's decode between its two products with kv_b, which is a dense layer."""
    latent, keys = inputs.layer.latent, inputs.k[:, None]
    q = inputs.q.unflatten(1, (inputs.layer.heads, -1))
    is_fp8 = inputs.layer.kv_format != "bf16"
    cache = layer.kv_cache.view(torch.float8_e4m3fn) if is_fp8 else layer.kv_cache

    def call() -> Tensor:
        _write(layer, inputs, step.slot_mapping[_NAME], keys, keys)
        query = q[..., :latent], q[..., latent:]
        if is_fp8 and layer.impl.supports_quant_query_input:
            query = layer._decode_concat_quant_fp8_op(*query, layer._q_scale)
        output: Tensor = layer.impl.forward_mqa(query, cache, step.attn_metadata[_NAME], layer)[0]
        return output.flatten(1)

    return call
