"""Stand between a vendor's Python code and its device code."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from narrowbench.harness.fake_gpu.device import CudaMeansCpu

# torch's own kernels that have no twin on the CPU, or in some release only a narrower one.
_ATEN_LAUNCHES = (
    "aten::_scaled_mm",
    *("aten::_scaled_mm_v2", "aten::_scaled_addmm_", "aten::_scaled_grouped_mm_v2"),
    *("aten::_convert_weight_to_int4pack", "aten::_weight_int4pack_mm"),
)
# How a shape function fails if its parameters are out of date, or it works only in torch.compile.
_UNUSABLE = re.compile(r"\(\) (takes |missing \d|got an unexpected keyword)|'fake_device'")
_ON_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class NoOutputError(Exception):
    """A launch was reached, but only a GPU can tell what it would return."""


class Launches(TorchDispatchMode):
    """Records what would have run on the GPU."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[str] = []
        # Operators that are written in Python, but need a device to compile their kernels.
        self.not_entered: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with CudaMeansCpu(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run torch's own operators, and record a launch in place of each device kernel.

        The dispatcher has bound the arguments to the operator's schema by now.
        """
        name, kwargs = func.name(), kwargs or {}
        is_query = not any(isinstance(item, Tensor) for item in (*args, *kwargs.values()))
        if name.startswith(("aten::empty", "aten::new_empty")):
            # A skipped kernel leaves its indices unwritten, and torch may go on to use them.
            made = func(*args, **kwargs)
            return made if made.is_floating_point() else made.zero_()
        if is_query or (func.namespace in ("aten", "prims") and name not in _ATEN_LAUNCHES):
            return func(*args, **kwargs)
        kernels = dict(re.findall(r"^(\w+)\S*: (.*)", torch._C._dispatch_dump(name), re.MULTILINE))
        key = next((key for key in ("CUDA", "CompositeExplicitAutograd") if key in kernels), None)
        if key is None:
            raise NotImplementedError(f"{name} has no CUDA kernel in this build")
        if name not in self.not_entered and re.search(r"\.py:\d|/dev/null", kernels[key]):
            with self.watching():
                return func.redispatch(_ON_CUDA, *args, **kwargs)
        self.seen.append(name)
        return _unwritten_output(func, args, kwargs) if func._schema.returns else None

    def compile_triton_instead(self) -> None:
        """Have each Triton launch only compile its kernel, in its first tuning configuration."""
        from triton.runtime import Autotuner, JITFunction

        run = JITFunction.run

        def compile_only(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self.seen.append(f"{kernel.__name__} (Triton, compiled)")
            return run(kernel, *args, **kwargs | {"warmup": True})

        def first_configuration(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

        JITFunction.run, Autotuner.run = compile_only, first_configuration

    def jit_module(self, name: str, exports: list[str] | None = None) -> Any:
        """Give a stand-in for a module that the vendor would compile."""
        return _JitModule(name, exports, lambda launch: self.seen.append(launch))

    def bind_native(self, owner: Any, name: str, instead: Callable[..., Any] | None = None) -> None:
        """Let a compiled function check its arguments, and fail for want of a device."""
        native = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                native(*args, **kwargs)
            except NoOutputError:
                pass
            except RuntimeError as error:
                if not _NO_DEVICE.search(str(error)):
                    raise
            self.seen.append(f"{owner.__name__}.{name}")
            return instead(*args, **kwargs) if instead else None

        setattr(owner, name, call)


_NO_DEVICE = re.compile(
    r"stub library|no CUDA-capable device|No CUDA GPUs|driver|cudaError|CUDA_ERROR|not initialized",
    re.IGNORECASE,
)


class _JitModule:
    def __init__(self, name: str, exports: list[str] | None, record: Callable[[str], None]) -> None:
        self._name, self._exports, self._record = name, exports, record

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("__") or (self._exports and function not in self._exports):
            raise AttributeError(f"the JIT module {self._name} has no function {function!r}")

        def call(*args: Any, **kwargs: Any) -> Any:
            self._record(f"{self._name}.{function} (JIT)")
            # FlashInfer's modules hand out runners, and ask them for sizes.
            return self if function == "init" else 0

        return call


def _unwritten_output(operator: Any, args: Any, kwargs: Any) -> Any:
    """Give an empty output of the shape that the operator would return.

    The operator's own shape function checks its arguments further, where it has one.
    """
    args, kwargs = tree_map_only(Tensor, lambda x: _like(x, "meta"), (args, kwargs))
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
        raise NoOutputError(f"{operator.name()} needs a GPU")
    try:
        return tree_map_only(Tensor, lambda x: _like(x, "cpu"), operator(*args, **kwargs))
    except (TypeError, AttributeError) as error:
        if not _UNUSABLE.search(str(error)):
            raise
        # The arguments fit the schema, so it is the vendor's shape function that is at fault.
        raise NoOutputError(f"{operator.name()} needs a GPU") from error


def _like(x: Tensor, device: str) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
