"""Tell torch and Triton that a GPU is there, and keep its tensors on the CPU."""

import contextlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Stream:
    cuda_stream = 0


class _Event:
    """An event that has always happened."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.record = self.wait = self.synchronize = self.query = _returning(True)


def pretend_gpu(capability: tuple[int, int]) -> None:
    """Make torch and Triton see a GPU of this capability, for as long as the process lasts."""
    # These hold on to the real functions when they are imported.
    import torch._dynamo.device_interface
    import torch.utils._triton

    properties = SimpleNamespace(
        name="No GPU",
        major=capability[0],
        minor=capability[1],
        multi_processor_count=132,
        total_memory=80 << 30,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
        max_threads_per_multi_processor=2048,
        memory_bus_width=5120,
        memory_clock_rate=2_619_000,
        clock_rate=1_980_000,
        is_integrated=False,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "current_stream": _Stream(),
        "mem_get_info": (properties.total_memory,) * 2,
        "synchronize": None,
        "MemPool": SimpleNamespace(),
        "use_mem_pool": contextlib.nullcontext(),
        "set_stream": None,
        "device": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _returning(answer))
    vars(torch.cuda).update(_exchange_device=_returning(0), _maybe_exchange_device=_returning(0))
    vars(torch.cuda)["Event"] = _Event
    vars(torch._C)["_cuda_getCurrentRawStream"] = _returning(0)
    torch.accelerator.current_device_index = _returning(0)
    setattr(torch.Tensor, "is_cuda", property(lambda tensor: True))  # noqa: B010
    torch.utils._triton.has_triton = _returning(True)  # type: ignore[assignment]
    os.environ["CUTE_DSL_ARCH"] = f"sm_{capability[0]}{capability[1]}" + "a" * (capability[0] > 8)
    _pretend_to_triton(capability)


def _pretend_to_triton(capability: tuple[int, int]) -> None:
    with contextlib.suppress(ModuleNotFoundError):
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
        driver.set_active(
            SimpleNamespace(
                get_current_device=_returning(0),
                get_current_stream=_returning(0),
                get_current_target=_returning(target),
                get_active_torch_device=_returning(torch.device("cpu")),
                get_benchmarker=_returning(None),
            )
        )


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        kwargs.pop("pin_memory", None)
        if func is torch.Tensor.to:
            args = [args[0], *("cpu" if _is_gpu(item) else item for item in args[1:2]), *args[2:]]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return (
        isinstance(device, int | str | torch.device)
        and torch.device(device).type != "cpu"
        and str(device) != "meta"
    )
