import importlib

import pytest
import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.adapters.common.torch_compile import bind_compiled
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cells import UnmetNeedError, UnsupportedError
from narrowbench.matrix.catalog.environments.vendors import load_matrix

IMPLEMENTATIONS = load_matrix().implementations
CASE = {"m": 64, "n": 256, "k": 256}


def require(impl, case, capability, op="fp8-gemm"):
    needs = adapters.load(IMPLEMENTATIONS[op][impl].adapter).needs
    if refusal := needs.hardware_refusal(capability):
        raise UnsupportedError(refusal)
    needs.require_case(case)


def test_every_entry_of_the_matrix_names_an_adapter_that_loads_without_its_vendor():
    assert IMPLEMENTATIONS.keys() == OPERATIONS.keys()
    for table in IMPLEMENTATIONS.values():
        for implementation in table.values():
            assert isinstance(adapters.load(implementation.adapter), adapters.Adapter)


@pytest.mark.parametrize(
    ("impl", "capability", "change", "reason"),
    [
        (
            "flashinfer/groupwise-trtllm",
            (12, 0),
            {},
            "needs compute capability 10.0 to 10.3; this GPU is 12.0",
        ),
        ("vllm/triton", (8, 0), {}, "needs compute capability 8.9 or later; this GPU is 8.0"),
        ("torch/cublas", (10, 0), {}, "needs compute capability 9.0; this GPU is 10.0"),
        ("flashinfer/blockscale", None, {}, "needs compute capability 9.0; this is a CPU run"),
        ("vllm/cutlass", (9, 0), {"k": 200}, "needs K to be a multiple of 16; it is 200"),
        # A kernel that cannot do a partial block says so.
        ("sglang/cutlass", (9, 0), {"n": 576}, "needs N to be a multiple of 128; it is 576"),
    ],
)
def test_a_refusal_names_the_need_and_what_was_found(impl, capability, change, reason):
    with pytest.raises(UnsupportedError) as refusal:
        require(impl, CASE | change, capability)
    assert str(refusal.value) == reason


def admitted(capability, op="fp8-gemm"):
    found = set()
    for impl in IMPLEMENTATIONS[op]:
        try:
            require(impl, CASE | {"dtype": "bf16"}, capability, op)
        except UnsupportedError:
            continue
        found.add(impl)
    return found


def test_which_gpus_admit_which_kernels():
    everything = set(IMPLEMENTATIONS["fp8-gemm"])
    hopper, data_centre = {"torch/cublas", "flashinfer/blockscale"}, "flashinfer/groupwise-trtllm"
    assert admitted((9, 0)) == everything - {"flashinfer/groupwise", data_centre, "vllm/b12x"}
    assert admitted((10, 0)) == everything - hopper - {"vllm/b12x"}
    assert admitted((12, 0)) == everything - hopper - {data_centre}
    assert admitted((8, 9)) == {"vllm/triton", "sglang/triton", "torch/emulated"}
    assert admitted((8, 0)) == admitted(None) == {"torch/emulated"}


def test_no_kernel_that_needs_fp4_hardware_is_let_onto_hopper():
    for op, expected in {
        "nvfp4-gemm": {"torch/emulated"},
        "nvfp4-quant": {"torch/eager", "torch/compiled", "torchao/compiled"},
        "nvfp4-rht": {"torch/compiled"},
    }.items():
        assert admitted((9, 0), op) == expected | {"narrowbench/triton"}
    assert admitted((10, 0), "nvfp4-quant") == set(IMPLEMENTATIONS["nvfp4-quant"])
    gemms = set(IMPLEMENTATIONS["nvfp4-gemm"])
    assert admitted((10, 0), "nvfp4-gemm") == gemms - {"vllm/b12x", "flashinfer/b12x"}
    data_centre = {"flashinfer/trtllm", "flashinfer/cute-dsl", "sglang/linear-flashinfer-trtllm"}
    assert admitted((12, 0), "nvfp4-gemm") == gemms - data_centre


@pytest.mark.slow
def test_each_of_twelve_shapes_gets_its_own_static_kernel():
    shapes = []

    def counting_backend(graph, example_inputs):
        shapes.extend(tuple(x.shape) for x in example_inputs)
        return graph.forward

    def double(x):
        return 2 * x

    for rows in range(2, 14):
        assert bind_compiled(double, torch.ones(rows, 3), counting_backend)().sum() == 6 * rows
    assert shapes == [(rows, 3) for rows in range(2, 14)]


@pytest.mark.parametrize(("rows", "aligned"), [(1, 4), (6, 8), (64, 64)])
def test_scale_layouts_keep_the_values(rows, aligned):
    scales = torch.arange(rows * 3.0).view(rows, 3)
    for laid_out, stride in (
        (layouts.column_major(scales), rows),
        (layouts.tma_aligned(scales), aligned),
    ):
        assert torch.equal(laid_out, scales)
        assert laid_out.stride() == (1, stride)


def inputs(scales):
    return OPERATIONS["fp8-gemm"].build(CASE | {"scales": scales}, torch.device("cpu")).inputs


def test_on_blackwell_deepgemm_takes_only_power_of_two_scales_and_packs_them_ahead(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))

    def transform(scales, mn, k, recipe, is_sfa):
        assert (torch.frexp(scales).mantissa == 0.5).all()
        return tuple(scales.shape), mn, k, recipe, is_sfa

    with pytest.raises(UnsupportedError, match="--set scales=pow2"):
        layouts.deepgemm_scales(inputs("float32"), transform)
    assert layouts.deepgemm_scales(inputs("pow2"), transform) == (
        ((64, 2), 64, 256, (1, 128, 128), True),
        ((2, 2), 256, 256, (1, 128, 128), False),
    )


def test_a_gate_works_once_the_package_of_torchs_adapters_is_imported(monkeypatch):
    importlib.import_module("narrowbench.harness.adapters.torch")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(UnmetNeedError, match=r"8\.9"):
        adapters.require_8_bit_tensor_cores("fp8-block")
