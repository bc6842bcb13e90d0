"""Start as much of SGLang as a layer needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from narrowbench.harness.adapters import release_of, version_of
from narrowbench.harness.adapters.common import layer_building
from narrowbench.harness.records.cells import UnsupportedError


def require_release() -> None:
    if release_of("sglang") < (0, 5, 23):
        raise UnsupportedError(
            f"this suite needs SGLang 0.5.23 or later, not {version_of('sglang')}"
        )


@contextmanager
def started(x: torch.Tensor, *, ep_size: int = 1, **flags: str) -> Iterator[None]:
    """Start SGLang with these server flags, to build a layer. They hold until the next start."""
    require_release()
    from sglang.srt.server_args import ServerArgs

    with published(ServerArgs(model_path="dummy", **flags), x, ep_size):
        yield


@contextmanager
def published(arguments: Any, x: torch.Tensor, ep_size: int = 1) -> Iterator[None]:
    """Put a server's arguments in force, as while it loads a model for these activations."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config

    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, layer_building.rendezvous(), 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
    initialize_moe_config()
    initialize_fp8_gemm_config()
    # A layer reads its share of the experts while it is built. There are no other ranks to ask.
    widths = dict.fromkeys(("tp_size", "attn_tp_size", "moe_ep_size"), ep_size)
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_ep_group"))
    share = widths | groups if ep_size > 1 else {}
    with runtime_context.get_parallel().override(**share), layer_building.as_a_model_loader(x):
        yield


def model_default(config: dict[str, Any] | None, ep_size: int, *, is_gpt_oss: bool) -> str:
    """Give the expert backend that the server takes for `auto`.

    It goes by the model's family. Qwen3's rule stands for all but gpt-oss.
    """
    require_release()
    from sglang.srt.arg_groups.model_overrides import gpt_oss, qwen3_moe
    from sglang.srt.server_args import ServerArgs

    rule = gpt_oss._gpt_oss_overrides if is_gpt_oss else qwen3_moe._qwen3_moe_family_overrides
    model = SimpleNamespace(quantization_config=config, architectures=["a model"])
    arguments = ServerArgs(model_path="dummy", ep_size=ep_size, tp_size=ep_size)
    vars(arguments)["_quantization_explicitly_unset"] = False  # Reading a model would set it.
    chosen = str(rule(arguments, model).get("moe_runner_backend", "auto"))
    # A later rule, for every family.
    is_nvfp4 = config is not None and config["quant_method"] == "modelopt_fp4"
    is_past_sm100 = torch.cuda.get_device_capability() >= (11, 0)
    return "flashinfer_cutlass" if chosen == "auto" and is_nvfp4 and is_past_sm100 else chosen


def fuses_shared_expert() -> bool:
    """Ask whether the backend in force may take a shared expert as one more. Call while started."""
    from sglang.srt.arg_groups import overrides
    from sglang.srt.layers.moe.utils import get_moe_runner_backend

    flags = SimpleNamespace(moe_runner_backend=get_moe_runner_backend().value)
    return not overrides._moe_runner_fusion_disable(flags)


def quantization(config: dict[str, Any] | None) -> Any:
    from sglang.srt.layers.quantization import get_quantization_config

    if config is None:
        return None
    whole: dict[str, Any] = config | {"packed_modules_mapping": {}}
    # The server moves these checkpoints to Marlin's classes, where their config allows it.
    method = config["quant_method"]
    if method in ("awq", "gptq"):
        marlin = get_quantization_config(f"{method}_marlin")
        method = marlin.override_quantization_method(config, None) or method
    with layer_building.refusals():
        return get_quantization_config(method).from_config(whole)
