"""Start as much of vLLM as a layer needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from narrowbench.harness.adapters import dotted, release_of, version_of
from narrowbench.harness.adapters.common import layer_building
from narrowbench.harness.records.cells import UnsupportedError

_Call = Callable[[], torch.Tensor]
InAStep = Callable[[_Call], _Call]

# What `vllm serve` takes in one step on a large GPU.
BATCHED_TOKENS = 8192
# What the first layer imports as it chooses its kernel, which takes 7 s.
LAYER_IMPORTS = (
    *("vllm.v1.executor", "vllm.model_executor.kernels.linear"),
    *("vllm.model_executor.layers.quantization.quark.quark", "flashinfer"),
)


def require_release(oldest: tuple[int, int] = (0, 35)) -> None:
    if release_of("vllm") < oldest:
        needed = dotted(oldest)
        raise UnsupportedError(f"this suite needs vLLM {needed} or later, not {version_of('vllm')}")


@contextmanager
def started(x: torch.Tensor, *, expert_parallel: bool = False, **backends: str) -> Iterator[None]:
    """Start vLLM to build a layer.

    `backends` are the server's flags, such as moe_backend="triton".
    """
    require_release()
    from vllm.config import CompilationConfig, VllmConfig
    from vllm.config.kernel import KernelConfig

    # Outside a compiled model, every operation must run its own CUDA kernel.
    config = VllmConfig(
        kernel_config=KernelConfig(**backends), compilation_config=CompilationConfig(mode=0)
    )
    config.scheduler_config.max_num_batched_tokens = max(BATCHED_TOKENS, len(x))
    config.parallel_config.enable_expert_parallel = expert_parallel
    with configured(config, x):
        model = SimpleNamespace(model_type=None)
        config.model_config = SimpleNamespace(
            dtype=x.dtype,
            hf_text_config=model,
            hf_config=model,
            quantization=None,
            quantization_config=None,
        )
        yield


@contextmanager
def configured(config: Any, x: torch.Tensor) -> Iterator[None]:
    """Put a config in force, as while the engine loads a model for these activations."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker import workspace

    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, layer_building.rendezvous(), 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(x.device)
        with layer_building.as_a_model_loader(x):
            yield


def in_a_step() -> InAStep:
    """Give a wrapper for kernels that ask the engine about their step. Call this while started."""
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import create_forward_context, override_forward_context

    step = create_forward_context(None, get_current_vllm_config())

    def run(call: _Call) -> torch.Tensor:
        with override_forward_context(step):
            return call()

    return lambda call: partial(run, call)


def quantization(config: dict[str, Any] | None, *, is_gpt_oss: bool = False) -> Any:
    from vllm.model_executor.layers.quantization import get_quantization_config

    if config is None:
        return None
    method = "gpt_oss_mxfp4" if is_gpt_oss else config["quant_method"]
    with layer_building.refusals():
        return get_quantization_config(method).from_config(config)
