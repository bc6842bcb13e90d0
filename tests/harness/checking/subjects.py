"""A right kernel for each operation, in the form that a user writes, and ways to spoil one."""

import inspect

import torch

import narrowbench
from narrowbench.harness.base.poison import tensors_in
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import METHODS, Measurement
from tests.user_files import every_operation, serving_operations

HONEST = {
    "fp8-gemm": every_operation.fp8_gemm,
    "fp8-linear": every_operation.fp8_linear,
    "nvfp4-gemm": every_operation.nvfp4_gemm,
    "nvfp4-w4a16-gemm": every_operation.w4a16,
    "w8a8-gemm": serving_operations.w8a8_gemm,
    "int4-gemm": serving_operations.int4_gemm,
    "w8a16-gemm": serving_operations.w8a16_gemm,
    "fp8-quant": every_operation.fp8_quant,
    "nvfp4-quant": every_operation.nvfp4_quant,
    "mx-cast": every_operation.mx_cast,
    "nvfp4-rht": every_operation.nvfp4_rht,
    "silu-quant": serving_operations.silu_quant,
    "rms-norm-quant": serving_operations.rms_norm_quant,
    "grouped-gemm": serving_operations.grouped_gemm,
    "moe": serving_operations.moe,
}
EVERY = list(HONEST)
GEMMS, CASTS, FUSED_CASTS = EVERY[:7], EVERY[7:11], EVERY[11:13]
_FIELDS = {
    "fp8-gemm": {"scales": "float32"},
    "mx-cast": {"mode": "dim0_mxfp8_rceil", "block_size": 32},
    "nvfp4-rht": {"rounding": "nearest"},
    "w8a8-gemm": {"format": "fp8-channel"},
    "w8a16-gemm": {"format": "fp8-channel"},
    "int4-gemm": {"group_size": 128},
    "grouped-gemm": {"n": 128, "experts": 2, "format": "fp8-block", "layout": "contiguous"},
    "moe": {"n": 128, "experts": 4, "top_k": 2, "ep_size": 1, "routing": "uniform"}
    | {"format": "fp8-block", "activation": "silu"},
}


class Given:
    """The arguments that a user's kernel gets."""

    def __init__(self, op, arguments):
        self.op, self.arguments = op, arguments
        self.name = "a" if "a" in arguments else "x"
        self.live = arguments[self.name]

    def __getitem__(self, name):
        return self.arguments[name]

    def honest(self, live=None):
        """The right outputs, for the live operand or for other values."""
        arguments = self.arguments | {self.name: self.live if live is None else live}
        wanted = inspect.signature(HONEST[self.op]).parameters
        takes_all = any(item.kind is item.VAR_KEYWORD for item in wanted.values())
        return HONEST[self.op](**{k: v for k, v in arguments.items() if takes_all or k in wanted})()

    def matrices(self):
        """A and B in float32, with every scale applied."""
        decoded = serving_operations.decoded
        if self.op == "w8a8-gemm":
            return decoded("", self.live, self["a_scales"]), decoded(
                "", self["b"], self["b_scales"]
            )
        if self.op in ("int4-gemm", "w8a16-gemm"):
            form = self.arguments.get("format", "int4")
            return self.live.float(), decoded(form, self["b"], self["b_scales"])
        if self.op.startswith("fp8"):
            b = every_operation.fp8(self["b"], self["b_scales"], 128)
        else:
            b = every_operation.fp4(self["b"], self["b_scales"]) * self["alpha"]
        if self.op == "fp8-gemm":
            return every_operation.fp8(self.live, self["a_scales"], 1), b
        if self.op == "nvfp4-gemm":
            return every_operation.fp4(self.live, self["a_scales"]), b
        return self.live.float(), b


def adapter_of(op, prepare):
    """`prepare` takes a `Given`, and returns the call."""
    marked = narrowbench.kernel(op, "test/kernel")(lambda **given: prepare(Given(op, given)))
    return marked.narrowbench_adapter


def pending(op, **case):
    shape = {"m": 64, "k": 256} | ({"n": 128} if op in GEMMS else {})
    cell = Cell(env="env", suite=op, op=op, case=shape | _FIELDS.get(op, {}) | case, impl="t/k")
    return Measurement.pending(cell, METHODS["cpu"], "run")


def measure(bench, op, prepare, seed=1, **case):
    measurer = Measurer(bench, announce=lambda row: None, seed=seed)
    return measurer.measure(pending(op, **case), adapter_of(op, prepare))


def per_call(compute):
    return lambda given: lambda: compute(given)


def copies(raw):
    return raw.clone() if isinstance(raw, torch.Tensor) else [copies(item) for item in raw]


def bits(x):
    return x.contiguous().view(torch.uint8)


def with_one_bad_tile(raw):
    first = tensors_in(raw)[0]
    first.view(torch.uint8)[:4, 16:32] = 0x55
    return raw


def assert_wrong(row, code=None, **fields):
    """The row's cause must have this code, if one is given, and these fields."""
    assert (row.status, row.samples_us) == ("wrong", []), row.reason
    assert code in (None, row.cause.code), row.cause
    assert {name: row.cause.fields.get(name) for name in fields} == fields, row.cause
    assert row.reason == str(row.cause)
