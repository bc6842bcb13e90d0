"""A caveat excuses one probe of one library's kernel, as far as its bound, and nothing else."""

from dataclasses import replace

import pytest
import torch

from narrowbench.harness.adapters import Needs, Prepared
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.records.caveats import BY_NAME, CAVEATS, SCRIPT_FOLDER
from narrowbench.harness.records.known_faults import KNOWN_FAULTS, known_fault
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from tests.harness.checking.subjects import assert_wrong, pending, with_one_bad_tile
from tests.support import ROOT, kernels


def measure(bench, op, impl, library, compute, *, is_users=False, dispatched=None):
    def prepare(inputs):
        return Prepared(lambda: compute(inputs), library=library, dispatched=dispatched)

    adapter = replace(Needs()(prepare), is_users=is_users)
    return Measurer(bench, lambda row: None).measure(replace(pending(op), impl=impl), adapter)


def ignoring_strides(inputs):
    data = inputs.a.data
    dense = data.as_strided(data.shape, (data.shape[1], 1))
    return kernels.product(replace(inputs.a, data=dense), inputs.b)


def blockscale(bench, compute, library="flashinfer 0.7.8", impl="flashinfer/blockscale", **more):
    return measure(bench, "fp8-gemm", impl, library, compute, **more)


@pytest.mark.parametrize("library", ["flashinfer 0.7.8", "flashinfer 0.11.0"])
def test_a_known_limit_gets_a_time_and_carries_to_a_newer_release(bench, library):
    row = blockscale(bench, ignoring_strides, library)
    assert (row.status, row.cause, row.caveats) == ("ok", None, ["flashinfer-slice"])
    assert row.samples_us


@pytest.mark.parametrize(
    "other",
    [
        {"library": "flashinfer 0.5.0"},
        {"library": "vllm 0.7.8"},
        {"impl": "flashinfer/cutlass"},
        {"is_users": True},
        {"impl": "vllm/cutlass", "library": "vllm 0.36.0"},  # Which mended it.
    ],
    ids=str,
)
def test_the_same_fault_in_any_other_kernel_is_wrong(bench, other):
    row = blockscale(bench, ignoring_strides, **other)
    assert_wrong(row, probe="strided-rows")
    assert row.caveats == []


@pytest.mark.parametrize(
    ("rows", "cause"), [(1, {"probe": "one-row"}), (64, {"step": "first-call"})]
)
def test_a_new_fault_in_a_kernel_with_a_caveat_is_still_wrong(bench, rows, cause):
    def compute(inputs):
        out = ignoring_strides(inputs)
        return with_one_bad_tile(out) if len(out) == rows else out

    row = blockscale(bench, compute)
    assert_wrong(row, **cause)
    assert row.caveats == []


def test_a_caveat_whose_probe_passes_is_recorded_as_passed(bench):
    row = blockscale(bench, lambda inputs: kernels.product(inputs.a, inputs.b))
    assert (row.status, row.caveats, row.caveats_passed) == ("ok", [], ["flashinfer-slice"])


def summed_in_bf16(parts, spoil=lambda out: out):
    def compute(inputs):
        a, b = inputs.a.float(), inputs.b.dequantize().float()
        if len(a.unique()) > 200:  # Random values, whose error only the limits judge.
            return (a @ b.T).bfloat16()
        total = 0
        for left, right in zip(a.chunk(parts, 1), b.chunk(parts, 1), strict=True):
            total = (total + (left @ right.T).bfloat16()).bfloat16()
        return spoil(total) if bool((a >= 0).all() and (b >= 0).all()) else total

    return compute


@pytest.mark.parametrize(
    ("impl", "dispatched"), [("vllm/humming", None), ("vllm/default", "HummingLinearKernel")]
)
def test_a_loss_of_precision_within_its_bound_gets_a_time(bench, impl, dispatched):
    compute = summed_in_bf16(3)
    row = measure(bench, "int4-gemm", impl, "vllm 0.36.0", compute, dispatched=dispatched)
    assert (row.status, row.reason, row.caveats) == ("ok", None, ["humming-bf16-sums"])


def test_a_default_has_only_the_caveats_of_the_kernel_that_it_chose(bench):
    compute = summed_in_bf16(3)
    row = measure(bench, "int4-gemm", "vllm/default", "vllm 0.36.0", compute, dispatched="Machete")
    assert_wrong(row, "wrong-values", probe="long-sums")


@pytest.mark.parametrize("spoil", [lambda out: out * 1.04, lambda out: out * torch.nan])
def test_a_loss_past_the_bound_is_wrong_in_the_caveats_own_probe(bench, spoil):
    row = measure(bench, "int4-gemm", "vllm/humming", "vllm 0.36.0", summed_in_bf16(3, spoil))
    assert_wrong(row, probe="long-sums")


@pytest.mark.parametrize("caveat", CAVEATS, ids=lambda caveat: caveat.name)
def test_a_caveat_names_real_kernels_and_a_script_and_is_in_the_manual(caveat):
    kernels_of = load_matrix().implementations
    assert all(any(impl in kernels_of[op] for op in caveat.ops) for impl in caveat.impls)
    assert (ROOT / SCRIPT_FOLDER / caveat.script.split()[0]).is_file()
    assert f"`{caveat.name}`" in (ROOT / "docs/check.md").read_text()
    assert BY_NAME[caveat.name] is caveat
    # Any answer may come only from a layout that no server passes.
    assert caveat.bound or not caveat.is_reachable


@pytest.mark.parametrize(
    ("change", "is_known"),
    [
        ({}, True),
        ({"case": {"window": 0}}, False),
        ({"library": "sglang 0.6.0"}, False),
        ({"impl": "sglang/fa3"}, False),
        ({"code": "not-finite"}, False),
    ],
)
def test_a_known_fault_explains_only_what_its_script_shows(change, is_known):
    seen = {"op": "attention", "impl": "sglang/triton", "library": "sglang 0.5.23"}
    seen |= {"case": {"window": 128}, "code": "over-limit"}
    assert (known_fault(**seen | change) is not None) == is_known


@pytest.mark.parametrize("known", KNOWN_FAULTS, ids=lambda known: known.script)
def test_a_known_fault_names_a_real_kernel_and_a_script_that_the_manual_has(known):
    assert known.impl in load_matrix().implementations[known.op]
    assert (ROOT / SCRIPT_FOLDER / known.script).is_file()
    assert known.script in (ROOT / "docs/check.md").read_text()
