"""`run --dry-run --on GPU` says what that GPU would run, with nothing installed."""

import re

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.gpus import find_gpu_model, names_by_capability


@pytest.fixture
def kernels_on(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(gpu, envs=("vllm", "sglang")):
        assert cli.main(["run", *envs, "--runner=venv", "--dry-run", "--on", gpu]) == 0
        table = capsys.readouterr().out.partition("Environments")[0]
        return re.sub(" +", " ", table)

    return run


def test_an_a100_has_int8_and_marlin_but_no_fp8_products(kernels_on):
    table = kernels_on("a100")
    assert "Kernels on the A100, compute capability 8.0" in table
    assert "\nw8a8-gemm int8-channel vllm/cutlass, sglang/cutlass\n" in table
    assert "\nw8a16-gemm fp8-channel vllm/default, vllm/marlin, sglang/marlin\n" in table
    assert "\nw8a8-gemm fp8-channel" not in table
    assert "\nfp8-linear vllm/default\n" in table
    assert "deepgemm" not in table
    assert "Run on hardware" not in table
    assert "Nothing would run for fp8-gemm" in table


def test_only_hopper_has_run_on_hardware(kernels_on):
    assert "Run on hardware" in kernels_on("H200")
    assert "Run on hardware" not in kernels_on("rtx5090")


def test_two_releases_of_one_vendor_are_told_apart(kernels_on):
    table = kernels_on("a100", ["vllm-0.35.0", "vllm-0.36.0"])
    assert "\nfp8-linear vllm/default@vllm-0.35.0, vllm/default@vllm-0.36.0\n" in table


def test_a_gpu_that_was_not_checked_is_promised_nothing(kernels_on):
    assert re.search(r"Operation Format Not checked\n", kernels_on("b300"))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("rtx4090", "RTX 4090"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 5090", "RTX 5090"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        *((name.upper(), name) for names in names_by_capability().values() for name in names),
    ],
)
def test_a_gpu_is_found_by_its_usual_names(text, name):
    assert find_gpu_model(text).name == name


@pytest.mark.parametrize("text", ["mi300x", "a1000", "rtx", ""])
def test_any_other_name_is_refused(text):
    with pytest.raises(UsageError, match="Only NVIDIA's are supported, from Ampere on: A100"):
        find_gpu_model(text)


def test_it_never_starts_a_real_run(capsys):
    assert cli.main(["run", "vllm", "--on", "a100"]) == 2
    assert "--on needs --dry-run" in capsys.readouterr().err
