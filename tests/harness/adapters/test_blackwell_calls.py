"""What each Blackwell adapter hands its vendor, which a recorder stands in for."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from narrowbench.harness.adapters.deepgemm import releases
from narrowbench.harness.adapters.flashinfer import gemm as flashinfer
from narrowbench.harness.adapters.flashinfer.releases import writable_view
from narrowbench.harness.adapters.torch import gemm as pytorch
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cells import UnsupportedError


def inputs_of(op, **case):
    return OPERATIONS[op].build({"n": 384, "k": 256} | case, torch.device("cpu")).inputs


def use_gpu(monkeypatch, gpu):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)


@pytest.fixture
def groupwise(monkeypatch):
    gemm = Mock()
    gemm.is_backend_supported = lambda backend, capability: capability != 110
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__version__="1"))
    monkeypatch.setitem(sys.modules, "flashinfer.gemm", SimpleNamespace(gemm_fp8_nt_groupwise=gemm))
    use_gpu(monkeypatch, (10, 0))
    return gemm


def test_flashinfers_groupwise_gemm_gets_mn_major_scales(groupwise):
    inputs = inputs_of("fp8-gemm", m=6, scales="float32")
    flashinfer.groupwise.prepare(inputs).run()

    (_, _, a_scales, b_scales), options = groupwise.call_args
    assert (options["backend"], options["scale_major_mode"]) == ("cutlass", "MN")
    assert (a_scales.stride(), b_scales.stride()) == ((6, 1), (3, 1))
    assert torch.equal(a_scales.T, inputs.a.scales)
    assert torch.equal(b_scales.T, inputs.b.scales)


def test_flashinfers_own_list_of_gpus_is_a_gate(groupwise, monkeypatch):
    use_gpu(monkeypatch, (11, 0))
    with pytest.raises(UnsupportedError, match=r"no cutlass backend for compute capability 11\.0"):
        flashinfer.groupwise.prepare(inputs_of("fp8-gemm", m=6, scales="float32"))


def test_cublas_gets_alpha_ready_made_or_its_row_says_otherwise(monkeypatch):
    inputs = inputs_of("nvfp4-gemm", m=6, dtype="fp16")
    monkeypatch.setattr(functional, "scaled_addmm_", gemm := Mock(), raising=False)
    kernel = pytorch.cublas_nvfp4.prepare(inputs)
    kernel.run()

    alpha = 1 / (inputs.a.global_scale * inputs.b.global_scale).item()
    assert gemm.call_args.kwargs == {"beta": 0, "alpha": pytest.approx(alpha)}
    assert (gemm.call_args.args[0].dtype, kernel.notes) == (torch.float16, ())
    monkeypatch.delattr(functional, "scaled_addmm_")
    assert "in a kernel of its own" in pytorch.cublas_nvfp4.prepare(inputs).notes[0]


def test_deepgemm_is_let_onto_the_gpus_that_it_has_a_header_for(tmp_path, monkeypatch):
    module = SimpleNamespace(__name__="deep_gemm", __version__="1", __path__=[tmp_path])
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    (headers := tmp_path / "include/deep_gemm/impls").mkdir(parents=True)
    for name in ("sm90_fp8_gemm_1d2d.cuh", "sm100_fp8_fp4_gemm_1d1d.cuh", "sm120_bf16_gemm.cuh"):
        (headers / name).touch()

    def is_admitted(gpu):
        use_gpu(monkeypatch, gpu)
        try:
            releases.require_kernel(module)
        except UnsupportedError:
            return False
        return True

    gpus = [(9, 0), (10, 3), (11, 0), (12, 1)]
    assert list(filter(is_admitted, gpus)) == [(9, 0), (10, 3)]
    (headers / "sm120_fp8_fp4_gemm_1d1d.cuh").touch()
    assert list(filter(is_admitted, gpus)) == [(9, 0), (10, 3), (12, 1)]


def test_what_flashinfer_writes_beside_its_cubins_goes_to_the_cache(tmp_path):
    package, cache = tmp_path / "cubins", tmp_path / "cache"
    for name in ("158f", "flashinfer"):  # An earlier run as root left the second.
        (package / name).mkdir(parents=True)
    (package / "158f/gemm.cubin").write_text("code")

    view = writable_view(package, cache)
    (view / "flashinfer/trtllm").mkdir(parents=True)
    assert writable_view(package, cache) == view
    assert (view / "158f/gemm.cubin").read_text() == "code"
    assert list((package / "flashinfer").iterdir()) == []
