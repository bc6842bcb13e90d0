"""The user's own tensors, in files that the safetensors library wrote."""

import sys

import pytest
import torch
from safetensors.torch import save_file

import narrowbench as api
from narrowbench.harness.base.inputs import digest, gaussian, with_outliers
from narrowbench.matrix import cli
from tests.reports import all_pages
from tests.support import ON_CPU, contenders, narrowbench, records

CPU = torch.device("cpu")
WEIGHT, ACTIVATIONS = with_outliers(128, 256, "w", CPU), gaussian(32, 256, "x", CPU)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "private folder" / "my, model.safetensors"
    path.parent.mkdir()
    tensors = {
        "up.weight": WEIGHT,
        "up.input": ACTIVATIONS.half(),
        "down.weight": WEIGHT.T.contiguous().float(),
        "up.bias": torch.ones(128),
        "positions": torch.ones(4, 4, dtype=torch.int64),
    }
    save_file(tensors, path, metadata={"format": "pt"})
    return path


def relative_error(x, format):
    return ((api.quantize(x, format).dequantize() - x).norm() / x.float().norm()).item()


@pytest.mark.slow
def test_casts_get_each_matrix_and_gemms_each_weight_with_its_activations(file, tmp_path):
    suites = ["--suite", "nvfp4-gemm", "--suite", "fp8-quant", "--set", "dtype=bf16", "--m", 4]
    out = tmp_path / "out"
    result = narrowbench("run", "torch", *ON_CPU, *suites, "--set", f"inputs={file}", "--out", out)

    assert result.returncode == 0, result.stderr
    rows = {
        (row["op"], row["case"]["tensor"]): row for row in contenders(out) if row["status"] == "ok"
    }
    assert {key: [row["case"].get(side) for side in "mnk"] for key, row in rows.items()} == {
        ("nvfp4-gemm", "up.weight"): [32, 128, 256],
        ("nvfp4-gemm", "down.weight"): [4, 256, 128],
        ("fp8-quant", "up.weight"): [128, None, 256],
        ("fp8-quant", "up.input"): [32, None, 256],
        ("fp8-quant", "down.weight"): [256, None, 128],
    }
    cast = rows["fp8-quant", "up.weight"]
    assert cast["input_digest"] == digest(WEIGHT)
    assert cast["format_error"] == pytest.approx(relative_error(WEIGHT, "fp8-block"), rel=1e-4)
    operands = [api.quantize(x, "nvfp4") for x in (ACTIVATIONS.half().bfloat16(), WEIGHT)]
    assert rows["nvfp4-gemm", "up.weight"]["input_digest"] == digest(
        *(part for x in operands for part in (x.data, x.scales, x.global_scale))
    )
    texts = [path.read_text() for path in out.rglob("*") if path.is_file()]
    assert not any("private folder" in text for text in texts)
    assert "inputs=my, model.safetensors" in all_pages(out)


@pytest.mark.slow
def test_a_matrix_that_is_not_finite_is_refused_by_name(tmp_path):
    save_file({"big": torch.full((2, 128), 1e9)}, tmp_path / "t.safetensors")
    options = ["--suite", "fp8-quant", "--set", "inputs=t.safetensors", "--set", "dtype=fp16"]
    narrowbench("run", "torch", *ON_CPU, *options, "--out", "out", cwd=tmp_path)
    (row,) = records(tmp_path / "out", "measurement", impl="torch/compiled")
    assert row["reason"] == "big holds NaN or infinity as torch.float16"


@pytest.mark.parametrize(
    ("spoil", "glob", "message"),
    [
        (lambda data: data, ":nothing*", "has no matrix named 'nothing*'"),
        (lambda data: data[:-5000], "", "is cut off"),
        (lambda data: data[:40], "", "its header is unreadable"),
        (lambda data: b"", "", "its header is unreadable"),
        (lambda data: b"\xff" * 64, "", "its header is unreadable"),
        (lambda data: b"\x02" + bytes(7) + b"[]", "", "its header is unreadable"),
        (lambda data: b"\x02" + bytes(7) + b"{}", "", "holds no BF16, F16 or F32 matrix"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "", "git lfs pull"),
        (lambda data: data.replace(b"[32,256]", b"[64,128]"), "", "up.input has 128 columns"),
        (lambda data: data, ".old", "is not FILE.safetensors"),
    ],
)
def test_a_bad_file_is_refused_at_once(file, capsys, spoil, glob, message):
    file.write_bytes(spoil(file.read_bytes()))
    assert cli.main(["run", "torch", "--set", f"inputs={file}{glob}"]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_file_and_a_clashing_option_are_named(file, capsys):
    assert cli.main(["formats", "gone.safetensors"]) == 2
    assert cli.main(["run", "--set", f"inputs={file}", "--shape", "8x128"]) == 2
    errors = capsys.readouterr().err
    assert "cannot read gone.safetensors" in errors
    assert "gives its own shapes" in errors


@pytest.mark.slow
def test_the_format_table_shows_what_the_transform_buys(file):
    result = narrowbench("formats", "gaussian", f"{file}:up.w*", "--python", sys.executable)

    def errors(inputs, format):
        (line,) = [x for x in result.stdout.splitlines() if inputs in x and f" {format} " in x]
        return [float(word) for word in line.split()[-2:]]

    assert errors("gaussian", "NVFP4") == pytest.approx([0.0952, 0.0952], abs=0.001)
    plain, transformed = errors("up.w* (1)", "MXFP4 FLOOR")
    assert plain == pytest.approx(relative_error(WEIGHT, "mxfp4"), rel=0.005)
    assert transformed < 0.9 * plain


def test_outlier_inputs_have_heavy_tails_and_a_few_large_channels():
    x = with_outliers(2048, 2048, "a", CPU).float()
    is_large = x.abs().median(dim=0).values > 4
    ordinary = x[:, ~is_large]
    assert 8 <= is_large.sum() <= 32
    assert ordinary.std() == pytest.approx(1, abs=0.02)
    # For a normal distribution this would be 0.00006.
    assert (ordinary.abs() > 4).float().mean() == pytest.approx(0.0048, abs=0.0003)
