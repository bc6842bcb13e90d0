"""Kernels from a user's own files. docs/kernels.md gives each operation's arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from narrowbench.harness.adapters import Adapter, Capability, Needs, Prepared
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.common.paged_cache import filled_caches
from narrowbench.harness.adapters.user import imports
from narrowbench.harness.formats.kv_cache import STORED_AS
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations.attention_reference import AttentionInputs
from narrowbench.harness.operations.casts import MxInputs
from narrowbench.harness.operations.expert_reference import MoeInputs
from narrowbench.harness.operations.fp8_gemm import Fp8GemmInputs, Fp8LinearInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs
from narrowbench.harness.operations.nvfp4_gemm import Nvfp4GemmInputs, W4A16Inputs
from narrowbench.harness.operations.weight_gemms import Int4Inputs, W8A8Inputs, W8A16Inputs
from narrowbench.harness.records.cells import UnmetNeedError
from narrowbench.harness.records.job import USER_PACKAGE
from narrowbench.harness.records.operations import descriptions
from narrowbench.harness.records.operations.int4 import GROUP_SIZE
from narrowbench.harness.records.text import error_text

_Function = TypeVar("_Function", bound=Callable[..., Callable[[], Any]])
_Arguments = dict[str, Any]
_ATTRIBUTE = "narrowbench_adapter"


def _fp8_linear(inputs: Fp8LinearInputs | Fp8GemmInputs) -> _Arguments:
    return {"a": inputs.a, "b": inputs.b.data, "b_scales": inputs.b.scales}


def _fp8_gemm(inputs: Fp8GemmInputs) -> _Arguments:
    return _fp8_linear(inputs) | {"a": inputs.a.data, "a_scales": inputs.a.scales}


def _w4a16_gemm(inputs: W4A16Inputs | Nvfp4GemmInputs) -> _Arguments:
    b = inputs.b
    scales = {"b_scales": b.scales, "b_swizzled_scales": layouts.swizzled_scales(b)}
    return {"a": inputs.a, "b": b.data, "alpha": (1 / b.global_scale).item(), **scales}


def _nvfp4_gemm(inputs: Nvfp4GemmInputs) -> _Arguments:
    a = inputs.a
    scales = {"a_scales": a.scales, "a_swizzled_scales": layouts.swizzled_scales(a)}
    rest = {"a": a.data, "alpha": inputs.alpha().item(), "dtype": inputs.dtype}
    return _w4a16_gemm(inputs) | scales | rest


def _mx_cast(inputs: MxInputs) -> _Arguments:
    mode = inputs.mode
    options = {"format": mode.format, "scaling": mode.scaling, "dims": mode.dims}
    return {"x": inputs.x, "block_size": inputs.block_size, **options}


def _w8a8_gemm(inputs: W8A8Inputs | GroupedInputs) -> _Arguments:
    a, b = inputs.a, inputs.b
    return {
        "a": a.data,
        "a_scales": a.scales,
        "b": b.data,
        "b_scales": b.scales,
        "format": b.format,
    }


def _weight_only(inputs: W8A16Inputs | Int4Inputs) -> _Arguments:
    b = inputs.b
    weight = {"b": b.data, "b_scales": b.scales, "b_zeros": b.zeros, "format": b.format}
    return {"a": inputs.a, "group_size": b.form.block[1], "dtype": inputs.a.dtype, **weight}


def _moe(inputs: MoeInputs) -> _Arguments:
    experts, routing = inputs.experts, inputs.routing
    given = {"x": inputs.x, "topk_ids": routing.ids, "topk_weights": routing.weights}
    for name, weights in (("w13", experts.w13), ("w2", experts.w2)):
        given[name] = weights.data
        parts = ("scales", "global_scales", "zeros")
        given |= {f"{name}_{part}": vars(weights)[part] for part in parts}
    group_size = experts.w2.form.block[1] if experts.format == "int4" else None
    own = {"format": experts.format, "group_size": group_size, "dtype": inputs.x.dtype}
    return vars(experts) | given | own


def _attention(inputs: AttentionInputs) -> _Arguments:
    layer = inputs.layer
    if layer.kv_format not in STORED_AS:
        raise UnmetNeedError(f"needs kv_format to be {' or '.join(STORED_AS)}")
    k_cache, v_cache, *_ = *filled_caches(inputs), None
    caches = {"k_cache": k_cache, "v_cache": v_cache, "softmax_scale": inputs.softmax_scale}
    scales = dict(zip(("k_scale", "v_scale"), layer.scales, strict=True))
    return vars(inputs) | vars(layer) | caches | scales


def _require_attention_arguments(op: str, values: _Arguments, named: Collection[str]) -> None:
    """Refuse a kind of attention that the function does not ask about."""
    if op == "attention":
        used = {
            "window": values["window"],
            "sinks": values["sinks"] is not None,
            "latent": values["latent"],
        }
        if lacking := [name for name, is_used in used.items() if is_used and name not in named]:
            raise UnmetNeedError(f"needs to name the argument {' and '.join(lacking)}")


def _require_int4_arguments(op: str, values: _Arguments, named: Collection[str]) -> None:
    """Refuse INT4 in a form that the function does not ask about, and so would misread."""
    if values.get("format") != "int4":
        return
    unusual = {name: values.get(name) is not None for name in ("b_zeros", "w13_zeros", "w2_zeros")}
    unusual["dtype"] = values["dtype"] != torch.bfloat16
    unusual["group_size"] = op == "moe" and values["group_size"] != GROUP_SIZE
    if lacking := [name for name, is_needed in unusual.items() if is_needed and name not in named]:
        raise UnmetNeedError(f"needs to name the argument {' and '.join(lacking)} for this INT4")


def _as_it_is(raw: Tensor) -> Tensor:
    return raw


# Where an operation's inputs or outputs have layouts: the arguments, and how to read the output.
# There is no hook for a user's own decoding, since work could hide there from the timer.
_INTERFACES: dict[str, tuple[Callable[[Any], _Arguments], Callable[[Any], Any]]] = {
    "fp8-gemm": (_fp8_gemm, _as_it_is),
    "fp8-linear": (_fp8_linear, _as_it_is),
    "nvfp4-gemm": (_nvfp4_gemm, _as_it_is),
    "nvfp4-w4a16-gemm": (_w4a16_gemm, _as_it_is),
    "w8a8-gemm": (_w8a8_gemm, _as_it_is),
    "w8a16-gemm": (_weight_only, _as_it_is),
    "int4-gemm": (_weight_only, _as_it_is),
    "grouped-gemm": (lambda inputs: vars(inputs) | _w8a8_gemm(inputs), _as_it_is),
    "moe": (_moe, _as_it_is),
    "attention": (_attention, _as_it_is),
    "silu-quant": (lambda x: {"x": x}, lambda raw: Cast(*raw)),
    "rms-norm-quant": (vars, lambda raw: Cast(*raw)),
    "fp8-quant": (lambda x: {"x": x}, lambda raw: Cast(*raw)),
    "nvfp4-quant": (lambda i: {"x": i.x, "global_scale": i.global_scale}, layouts.from_swizzled),
    "mx-cast": (_mx_cast, layouts.mx_casts),
    "nvfp4-rht": (lambda i: {"x": i.x, "stochastic": i.stochastic}, layouts.rht_casts),
}


def kernel(
    op: str,
    name: str,
    *,
    env: str | None = None,
    min_capability: Capability | None = None,
    max_capability: Capability | None = None,
    multiples: Mapping[str, int] | None = None,
    values: Mapping[str, Sequence[int | str]] | None = None,
) -> Callable[[_Function], _Function]:
    """Mark a function as a kernel to measure: it takes `op`'s inputs and returns the call to time.

    The host reads `op`, `name` and `env` from the file's text, so they must be literals.
    """
    known = {name: item.arguments for name, item in descriptions().items() if item.arguments}
    if op not in known:
        raise ValueError(f"unknown operation {op!r}; choose from {', '.join(known)}")
    arguments_of, decode = _INTERFACES.get(op, (vars, _as_it_is))
    needs = Needs(
        min_capability=min_capability or (max_capability and (0, 0)),
        max_capability=max_capability,
        multiples=multiples or {},
        values=values or {},
    )

    def mark(function: _Function) -> _Function:
        def prepare(inputs: Any) -> Prepared:
            values = arguments_of(inputs)
            _require_int4_arguments(op, values, named)
            _require_attention_arguments(op, values, named)
            run = function(**_asked_for(function, {name: values[name] for name in known[op]}))
            if not callable(run):
                raise TypeError(f"{name} must return the call to time, not {type(run).__name__}")
            read = inputs.valid_rows if isinstance(inputs, GroupedInputs) else decode
            return Prepared(run, read, library=f"user/{_file_of(function)}")

        named = tuple(inspect.signature(function).parameters)
        setattr(function, _ATTRIBUTE, Adapter(prepare, needs, is_users=True, named_arguments=named))
        return function

    return mark


def _file_of(function: Callable[..., Any]) -> str:
    """Give the path of a function's file, as the results store it."""
    path = function.__module__.removeprefix(f"{USER_PACKAGE}.").replace(".", "/")
    is_package = hasattr(inspect.getmodule(function), "__path__")
    return f"{path}{'/__init__' * is_package}.py"


def _asked_for(function: Callable[..., Any], offered: _Arguments) -> _Arguments:
    """Pick only the arguments that a function names, so that later releases can add some."""
    parameters = inspect.signature(function).parameters.values()
    if any(item.kind is item.VAR_KEYWORD for item in parameters):
        return offered
    for item in parameters:
        if item.name not in offered and item.default is item.empty:
            raise TypeError(f"there is no argument {item.name!r}; there are {', '.join(offered)}")
    return {item.name: offered[item.name] for item in parameters if item.name in offered}


def load(address: str) -> Adapter:
    """Load a user's adapter. A file that cannot be imported fails its own cells, and no others."""
    module, _, function = address.partition(":")
    try:
        marked = getattr(imports.import_module(module), function)
        adapter: Adapter = getattr(marked, _ATTRIBUTE)
    except (Exception, SystemExit) as error:
        cause = error

        def fail(inputs: Any) -> Prepared:
            raise ImportError(f"the file failed with {error_text(cause)}") from cause

        return Needs()(fail)
    return adapter
