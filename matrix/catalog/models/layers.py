"""The layers that one GPU runs in a forward pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.size_limits import MAX_DIMENSION
from narrowbench.matrix.catalog.models import architectures, context_length
from narrowbench.matrix.catalog.models.architectures import Architecture
from narrowbench.matrix.catalog.models.attention_layers import AttentionLayer, attention_layers
from narrowbench.matrix.catalog.models.blocks import block, count_blocks
from narrowbench.matrix.catalog.models.config import (
    Config,
    architecture_of,
    decoder_config,
    nested_configs,
)
from narrowbench.matrix.catalog.models.parts import AttentionPart, ExpertsPart, Linear, Part, Split
from narrowbench.matrix.catalog.models.patterns import time_limit
from narrowbench.matrix.catalog.models.quantisation import (
    SIDE_FILES,
    Quantisation,
    fields_of,
    method_of,
)
from narrowbench.matrix.catalog.models.schemes import WHOLE_ROW, QuantScheme
from narrowbench.matrix.catalog.models.stray_fields import require_no_stray
from narrowbench.matrix.catalog.models.tp_alignment import cut_blocks

# Parts outside the blocks, by a field that gives each away.
_OUTSIDE = {
    "vision_config": "the vision encoder",
    "audio_config": "the audio encoder",
    "num_nextn_predict_layers": "the multi-token prediction blocks",
    "mtp_num_hidden_layers": "the multi-token prediction blocks",
    "num_mtp_modules": "the multi-token prediction blocks",
    "hidden_size_per_layer_input": "the per-layer inputs",
    "hc_mult": "the hyper-connections",
    "attn_res_block_size": "the attention residuals",
    "use_head_wise_attn_gate": "the attention's gate for each head",
}
_MX_BLOCK = 32
_ALWAYS_FUSED = ("qkv", "gate and up")
SHARED_EXPERT = "shared expert"  # How the names of its layers begin.


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A dense layer multiplies by an N x K weight. Of experts, N is one's width on this GPU."""

    name: str
    kind: Literal["dense", "moe"]
    n: int
    k: int
    format: str
    count: int = 1
    group_size: int | None = None  # Of INT4.
    scheme: str | None = None  # Of INT4, unless it is compressed-tensors' symmetric one.
    dtype: str | None = None  # Of INT4's activations, unless it is BF16.
    weight_only: bool = False  # Whether NVFP4 leaves the activations in 16 bits.
    dynamic_scales: bool = False  # Of a dense layer's activations, in `fp8-tensor`.
    experts: int | None = None  # On this GPU.
    top_k: int | None = None
    activation: str | None = None
    ep_size: int | None = None

    @property
    def served_n(self) -> int:
        """Give N as an engine runs it.

        Both engines deal out MXFP4 experts in whole blocks, and pad the last GPU's share.
        """
        is_padded = self.kind == "moe" and self.format == "mxfp4"
        return self.n + -self.n % _MX_BLOCK * is_padded

    @property
    def fields(self) -> dict[str, int | str]:
        """Give the layer's fields besides the format, under the names that --set has for them."""
        own = {
            "group_size": self.group_size,
            "scheme": self.scheme,
            "dtype": self.dtype,
            "activation": self.activation,
            "ep_size": self.ep_size,
        }
        return {name: value for name, value in own.items() if value}


@dataclass(frozen=True, kw_only=True)
class ModelShard:
    """One GPU's share of a model."""

    name: str
    tp_size: int
    ep_size: int
    blocks: int
    layers: list[Layer]
    left_out: list[str]
    attention: list[AttentionLayer] = field(default_factory=list)
    attention_left_out: list[str] = field(default_factory=list)
    unservable: str | None = None  # Why the engines cannot load this share, if so.

    def with_shared_expert(self, layer: Layer) -> Layer | None:
        """Give an expert layer with the shared expert as one more, if that is like the others."""
        shared = (f"{SHARED_EXPERT} down", layer.k, layer.n, layer.format)
        if self.ep_size > 1 or shared not in [(x.name, x.n, x.k, x.format) for x in self.layers]:
            return None
        experts, top_k = (layer.experts or 0) + 1, (layer.top_k or 0) + 1
        return replace(
            layer, name=f"{layer.name} with the shared one", experts=experts, top_k=top_k
        )

    @property
    def has_experts(self) -> bool:
        return any(layer.kind == "moe" for layer in self.layers)

    @property
    def is_quantised(self) -> bool:
        return any(layer.format != "bf16" for layer in self.layers)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    place: str  # What an error calls it.
    config: Any  # What config.json holds.
    side_files: dict[str, Any] = field(default_factory=dict)  # What the one beside it holds.
    revision: str | None = None  # On Hugging Face.
    has_own_tokenizer: bool = False  # Whether its tokenizer is code that comes with it.

    def on_one_gpu(self, tp_size: int = 1, ep_size: int = 1) -> ModelShard:
        config, split = self._decoder, Split(self.name, tp_size, ep_size)
        if config.get("is_encoder_decoder"):
            raise config.guess("it is an encoder and a decoder")
        if config.get("add_cross_attention"):
            raise config.guess("it has add_cross_attention")
        if (needs := config.defaults.get("needs")) and not any(map(config.get, needs)):
            raise config.guess(f"it has no {needs[0]}")
        blocks = count_blocks(config)
        parts = [list(block(config, index, split)) for index in range(blocks)]
        with time_limit(self.place):
            quantisation = Quantisation(self.quantization_config, config, self._architecture)
            found = [
                item
                for index, own in enumerate(parts)
                for item in _layers(quantisation, index, own, split, is_fp16=self._is_fp16)
            ]
            quantisation.require_understood(blocks, is_multimodal=self._is_multimodal)
            unservable = cut_blocks(config, quantisation, parts, split)
            unservable = unservable or _mixed_fusion(quantisation, parts)
        counts = Counter(item for item in found if isinstance(item, Layer))
        if not counts:
            raise config.guess("no block is of a known kind")
        if any(max(layer.n, layer.k) > MAX_DIMENSION for layer in counts):
            raise UsageError(f"a weight of {self.name} has more than {MAX_DIMENSION} rows")
        has_experts = any(layer.kind == "moe" for layer in counts)
        left_out = ["the embedding and the output head", *(i for i in found if isinstance(i, str))]
        left_out += [
            part for key, part in _OUTSIDE.items() if self._chain[0].get(key) or config.get(key)
        ]
        left_out += filter(None, [config.defaults.get("left_out")])
        if self._is_fp16 and any(layer.dtype is None for layer in counts):
            left_out.append("FP16, since only INT4 layers are measured in it and the rest in BF16")
        require_no_stray(config, self._architecture, split, parts)
        left_out += ["communication between GPUs"] * (max(tp_size, ep_size) > 1)
        attention, attention_left_out = attention_layers(config, self._architecture, parts)
        return ModelShard(
            name=self.name,
            tp_size=tp_size,
            ep_size=ep_size if has_experts else 1,
            blocks=blocks,
            layers=[replace(layer, count=count) for layer, count in counts.items()],
            left_out=list(dict.fromkeys(left_out)),
            attention=attention,
            attention_left_out=list(dict.fromkeys(attention_left_out)),
            unservable=unservable,
        )

    @cached_property
    def quantization_config(self) -> Config:
        return fields_of(self._chain, self.side_files, self._decoder)

    @property
    def most_tokens(self) -> int | None:
        return context_length.most_tokens(self._decoder)

    @property
    def side_file_method(self) -> str | None:
        """Give the quantisation method, if a server would not look for the file that states it."""
        is_unread = any(SIDE_FILES[name] for name in self.side_files)
        return method_of(self.quantization_config) if is_unread else None

    @property
    def needs_own_code(self) -> bool:
        """Tell whether a server must run code that comes with the model."""
        outer = self._chain[0]
        # A built-in model has its sizes alone.
        may_have_code = "auto_map" in outer or "architectures" not in outer
        is_foreign = not architectures.is_in_transformers(str(outer.get("model_type")))
        return self.has_own_tokenizer or (may_have_code and is_foreign)

    @cached_property
    def _chain(self) -> list[dict[str, Any]]:
        return nested_configs(self.config, self.place)

    @cached_property
    def _architecture(self) -> Architecture:
        return architecture_of(self._chain, self.place)

    @cached_property
    def _decoder(self) -> Config:
        return decoder_config(self._chain, self.place)

    @cached_property
    def _is_fp16(self) -> bool:
        """Tell whether a server runs it in FP16. It goes by the outermost type that is stated."""
        stated = (fields.get(key) for fields in self._chain for key in ("dtype", "torch_dtype"))
        return next(filter(None, stated), None) in ("float16", "half")

    @property
    def _is_multimodal(self) -> bool:
        return len(self._chain) > 1 or "vision_config" in self._chain[0]


def _layers(
    quantisation: Quantisation, index: int, parts: list[Part], split: Split, *, is_fp16: bool
) -> Iterator[Layer | str]:
    for part in parts:
        if isinstance(part, str):
            yield part
        if isinstance(part, str | AttentionPart):
            continue
        found = (
            _dense(quantisation, index, part)
            if isinstance(part, Linear)
            else _experts(quantisation, index, part, split)
        )
        for layer, scheme in found:
            group = layer.k if scheme.group_size == WHOLE_ROW else scheme.group_size
            yield replace(
                layer,
                group_size=group,
                scheme=scheme.int4_scheme,
                dtype="fp16" if is_fp16 and scheme.format == "int4" else None,
                weight_only=scheme.weight_only,
            )
            if scheme.is_reordered:
                yield "the reordering of INT4's activations"


def _mixed_fusion(quantisation: Quantisation, parts: list[list[Part]]) -> str | None:
    """Find a layer that the engines always fuse, but whose weights differ in format."""
    for index, own in enumerate(parts):
        for part in (x for x in own if isinstance(x, Linear) and x.name.endswith(_ALWAYS_FUSED)):
            if len({quantisation.of_dense(index, part.parent, name) for name in part.rows}) > 1:
                return (
                    f"the weights of block {index}'s {part.name} layer differ in format, "
                    "but the engines load them as one"
                )
    return None


def _dense(
    quantisation: Quantisation, index: int, part: Linear
) -> Iterator[tuple[Layer, QuantScheme]]:
    by_scheme = defaultdict(list)
    for module in part.rows:
        by_scheme[quantisation.of_dense(index, part.parent, module)].append(module)
    for scheme, modules in by_scheme.items():
        own = " and ".join(module.partition("|")[0] for module in modules)
        layer = Layer(
            name=part.name if len(by_scheme) == 1 else own,
            kind="dense",
            n=sum(part.rows[module] for module in modules),
            k=part.k,
            format=scheme.format,
            dynamic_scales=scheme.dynamic_scales,
        )
        yield layer, scheme


def _experts(
    quantisation: Quantisation, index: int, part: ExpertsPart, split: Split
) -> Iterator[tuple[Layer, QuantScheme]]:
    every = part.experts * split.ep_size
    matrices = ["gate"] * part.is_gated + ["up", "down"]
    found = [quantisation.of_experts(index, part.parent, matrix, every) for matrix in matrices]
    # A scale for each whole row is a group of another size in each matrix.
    found = [QuantScheme("int4-channel") if x.group_size == WHOLE_ROW else x for x in found]
    layer = Layer(
        name="experts",
        kind="moe",
        n=part.n,
        k=part.k,
        format="+".join(scheme.format for scheme in dict.fromkeys(found)),
        experts=part.experts,
        top_k=part.top_k,
        activation=part.activation,
        ep_size=split.ep_size,
    )
    yield layer, found[0]
