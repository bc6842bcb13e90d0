"""A block's MLP, or its experts."""

import math
from collections.abc import Iterator

from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import ExpertsPart, Linear, Part, Split

_ACTIVATIONS = {"swish": "silu", "swiglu": "silu", "swigluoai": "gpt-oss"}
_USUALLY_UNGATED = ("relu2", "xielu")


def mlp(config: Config, split: Split) -> Iterator[Part]:
    usual = config.count("mlp_ratio") * config.size("hidden_size") or None
    width = config.count("dense_intermediate_size") or config.size("intermediate_size", usual)
    if config.defaults.get("dense_mlp_is_shared_expert"):
        width = config.size("shared_expert_intermediate_size")
    if config.get("block_auto_adjust_ff_dim"):
        width = _adjusted(config, config.size("block_ff_dim", width))
    yield from _pair(config, "", "mlp", split.share(width, "MLP width {}"))


def experts(config: Config, split: Split) -> Iterator[Part]:
    every, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    if top_k > every:
        raise config.error(f"each token takes {top_k} experts, but there are only {every}")
    width = config.count("moe_intermediate_size") or config.size("intermediate_size")
    hidden, latent = config.size("hidden_size"), config.count("moe_latent_size")
    count, n = split.experts(every, width)
    activation = _activation(config)
    if activation == "silu" and config.get("swiglu_limit"):
        yield "the clamp on SiLU"
    is_gated = bool(config.defaults["gated_mlp"])
    if is_gated == (activation in _USUALLY_UNGATED):
        activation = f"{'gated' if is_gated else 'ungated'} {activation}"

    # Beside an MLP, the experts are not inside the module that has the MLP's name.
    parent = "moe" if config.get("enable_moe_block") else "sparse"
    if latent:
        yield Linear(
            "into the experts", parent, {"fc1_latent_proj|routed_expert_down_proj": latent}, hidden
        )
    yield ExpertsPart(parent, count, top_k, n, latent or hidden, activation, is_gated)
    if latent:
        yield Linear(
            "out of the experts", parent, {"fc2_latent_proj|routed_expert_up_proj": hidden}, latent
        )
    yield "the routers"
    if (
        shared := config.count("shared_expert_intermediate_size")
        or config.count("n_shared_experts") * width
    ):
        shared = split.share(shared, "shared expert's width {}")
        yield from _pair(config, "shared expert ", f"{parent}.shared_experts", shared)


def has_gate(activation: str) -> bool:
    """Tell whether experts have a gate, by the name that `experts` gives their activation."""
    return not (activation.startswith("ungated ") or activation in _USUALLY_UNGATED)


def _adjusted(config: Config, width: int) -> int:
    """Give the real width of LFM2's MLP. Its config states that of an MLP with no gate."""
    if config.get("block_ffn_dim_multiplier") != 1:
        raise config.guess("block_ffn_dim_multiplier is not 1")
    multiple = config.size("block_multiple_of")
    return multiple * math.ceil(2 * width // 3 / multiple)


def _pair(config: Config, prefix: str, parent: str, width: int) -> Iterator[Part]:
    hidden = config.size("hidden_size")
    if config.defaults["gated_mlp"]:
        rows = {"gate_proj|gate_up_proj|w1": width, "up_proj|gate_up_proj|w3": width}
        yield Linear(f"{prefix}gate and up", parent, rows, hidden)
    else:
        yield Linear(f"{prefix}up", parent, {"up_proj|fc1|c_fc": width}, hidden)
    yield Linear(f"{prefix}down", parent, {"down_proj|w2|fc2|c_proj": hidden}, width)


def _activation(config: Config) -> str:
    name = str(config.get("fixed_activation") or config.get("hidden_act") or "silu").lower()
    return "gelu" if "gelu" in name else _ACTIVATIONS.get(name, name[:40])
