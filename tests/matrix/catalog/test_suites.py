"""The suites hold every case of the five upstream benchmarks."""

import sys

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.inputs.shape_text import parse_shape
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.selection import Selection

MATRIX = load_matrix()
M_SWEEP = [1, 16, 64, 128, 256, 512, 1024, 2048]


def contenders(*envs, shapes=(), **selection):
    selection["shapes"] = list(map(parse_shape, shapes))
    plan = make_plan(MATRIX, load_suites(), MATRIX.select(list(envs)), Selection(**selection))
    return [cell for cell in plan.cells if cell.role == "contender"]


def values(cells, *names):
    return {tuple(cell.case[name] for name in names) for cell in cells}


def test_the_nvfp4_sweep_defaults_to_llama_8b_in_both_dtypes():
    cells = contenders("sglang", suites=["nvfp4-gemm"], impls=["sglang/cutlass"])
    weights = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)
    assert sorted(
        tuple(cell.case[name] for name in ("m", "k", "n", "dtype")) for cell in cells
    ) == sorted(
        (m, *weight, dtype) for m in M_SWEEP for weight in weights for dtype in ("fp16", "bf16")
    )


def test_the_tp_size_divides_only_the_starred_side():
    cells = contenders("vllm", suites=["fp8-gemm"], models=["qwen2.5-7b"], tp_sizes=[2], ms=[1])
    assert values(cells, "m", "k", "n") == {
        (1, 3584, 2304),
        (1, 1792, 3584),
        (1, 3584, 18944),
        (1, 9472, 3584),
    }


def test_the_seven_models_give_each_weight_once():
    cells = contenders("vllm", suites=["fp8-gemm"], impls=["vllm/triton"], models=["all"], ms=[1])
    # Llama-70B and Qwen-72B share their attention weights.
    assert len(cells) == 6 * 4 + 8 - 2


def test_models_give_quantisers_their_activations_and_leave_training_casts_out():
    cells = contenders("torch", models=["8B"], ms=[16])
    assert {cell.suite for cell in cells} == {
        *("fp8-gemm", "nvfp4-gemm", "w8a8-gemm", "int4-gemm"),
        *("fp8-quant", "nvfp4-quant", "fused-quant"),
    }
    assert values([cell for cell in cells if "n" not in cell.case], "m", "k") == {
        (16, 4096),
        (16, 14336),
    }


def test_m_alone_keeps_the_suites_weights():
    cells = contenders("vllm", suites=["fp8-gemm"], impls=["vllm/triton"], ms=[1])
    assert [cell.case["m"] for cell in cells] == [1] * 5


def test_the_training_cast_has_14_shapes_with_either_rounding():
    sides = 5120, 10240, 2560, 11328, 512, 3584
    shapes = (
        [(8192, d) for d in sides] + [(d, 8192) for d in sides] + [(4096, 16384), (14336, 16384)]
    )
    assert values(contenders("transformer-engine"), "m", "k", "rounding") == {
        (*shape, rounding) for shape in shapes for rounding in ("nearest", "stochastic")
    }


UPSTREAM_MODES = {
    **{mode: (mode, "torch/compiled") for mode in ("dim0", "dim1", "dim0_dim1")},
    **{
        mode: (mode, "torchao/compiled")
        for mode in (
            *("dim0_mxfp8_floor", "dim0_mxfp8_rceil", "dim0_mxfp4_floor"),
            *("dim1_mxfp8_floor", "dim1_mxfp8_rceil"),
        )
    },
    "dim1_mxfp8_triton_floor": ("dim1_mxfp8_floor", "torchao/triton"),
    "dim1_mxfp8_cuda_floor": ("dim1_mxfp8_floor", "torchao/cuda"),
    "dim1_mxfp8_cuda_rceil": ("dim1_mxfp8_rceil", "torchao/cuda"),
}


@pytest.mark.parametrize(("name", "expected"), UPSTREAM_MODES.items())
@pytest.mark.slow
def test_each_upstream_mode_is_listed_runs_by_default_and_can_be_chosen(name, expected, capsys):
    def planned(*settings):
        cells = contenders("torch", "torchao", suites=["mx-cast"], settings=list(settings))
        assert values(cells, "m", "k", "block_size") == {(16384, 16384, 32)}
        return {(cell.case["mode"], cell.impl) for cell in cells}

    assert expected in planned() & planned(f"mode={name}")
    if name != expected[0]:
        assert planned(f"mode={name}") == {expected}
    assert cli.main(["list"]) == 0
    assert name in capsys.readouterr().out.split()


def test_each_shape_goes_to_the_suites_that_take_its_form():
    cells = contenders("vllm", shapes=["8x256x128", "8x128"], settings=["dtype=fp16"])
    assert {(cell.suite, cell.parts.shape) for cell in cells} == {
        ("nvfp4-gemm", "8x256x128"),
        ("int4-gemm", "8x256x128"),
        ("fp8-quant", "8x128"),
        ("nvfp4-quant", "8x128"),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        "vllm --models 8B Qwen2.5-7B --tp-sizes 1 2 --m 1 16",
        "--m 1 16 --tp-sizes 1 2 --models 8B Qwen2.5-7B vllm",
        "--m=1,16 vllm --models 8B,Qwen2.5-7B --tp-sizes=1 2",
        "--m 1, 16 --models 8B --models Qwen2.5-7B --tp-sizes 1 --tp-sizes 2 vllm",
    ],
)
def test_lists_may_be_spelt_in_any_usual_way(arguments, monkeypatch):
    given = []
    monkeypatch.setattr(
        "narrowbench.matrix.planning.run_spec.make_run_spec",
        lambda *asked, **_: sys.exit(given.extend(asked)),
    )
    assert cli.main(["run", *arguments.split()]) == 0
    assert given[:2] == [
        ["vllm"],
        Selection(models=["8B", "Qwen2.5-7B"], tp_sizes=[1, 2], ms=[1, 16]),
    ]
