"""Quantised safetensors reach a worker as the values that they stand for."""

import pytest
import torch
from safetensors.torch import save_file

from narrowbench.harness.operations import operands
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs import tensor_files

N, K = 192, 384
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def drawn(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high + sum(shape)))


def spread(grid, down, across):
    return grid.repeat_interleave(down, 0).repeat_interleave(across, 1)[:N, :K]


def in_words(nibbles, order=range(8)):
    return sum(nibbles[:, column::8] << 4 * place for place, column in enumerate(order)).int()


def scales(*shape):
    return 2.0 ** -drawn(6, *shape)


CODES = drawn(16, N, K)
SIGNED, BYTES = CODES - 8, (CODES[:, 0::2] | CODES[:, 1::2] << 4).byte()
ZEROS, GROUPS = drawn(15, N, 3) + 1, drawn(3, K)
BY_GROUP = spread(scales(N, 3), 1, 128)
SHIFTED = (CODES - spread(ZEROS, 1, 128)) * BY_GROUP
AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
NVFP4 = E2M1[CODES] * spread(scales(N, 24), 1, 16) / 4
GPTQ = {"qweight": in_words(CODES).T, "qzeros": in_words(ZEROS.T - 1), "scales": scales(N, 3).T}
INT4 = {"weight_packed": in_words(CODES), "weight_scale": scales(N, 3).bfloat16()}

CHECKPOINTS = {
    "fp8 in partial blocks": (
        {"weight": SIGNED.to(FP8), "weight_scale_inv": scales(2, 3)},
        SIGNED * spread(scales(2, 3), 128, 128),
    ),
    "fp8 by row": ({"weight": SIGNED.to(FP8), "weight_scale": scales(N, 1)}, SIGNED * scales(N, 1)),
    "fp8 by tensor": (
        {"weight": SIGNED.to(FP8), "weight_scale": torch.tensor(0.25), "input_scale": scales(1, 1)},
        SIGNED / 4,
    ),
    "mxfp8": (
        {"weight": SIGNED.to(FP8), "scale": scales(N, 12).to(torch.float8_e8m0fnu)},
        SIGNED * spread(scales(N, 12), 1, 32),
    ),
    "int8": ({"weight": SIGNED.char(), "weight_scale": scales(N)}, SIGNED * scales(N)[:, None]),
    "mxfp4": (
        {"weight_packed": BYTES, "weight_scale": (127 - drawn(6, N, 12)).byte()},
        E2M1[CODES] * spread(scales(N, 12), 1, 32),
    ),
    "modelopt's nvfp4": (
        {
            "weight": BYTES,
            "weight_scale": scales(N, 24).to(FP8),
            "weight_scale_2": torch.tensor(0.25),
        },
        NVFP4,
    ),
    "compressed-tensors' nvfp4": (
        {"weight_packed": BYTES, "weight_scale": scales(N, 24).to(FP8)}
        | {"weight_global_scale": torch.tensor([4.0])},
        NVFP4,
    ),
    "int4": (INT4 | {"weight_shape": torch.tensor([N, K])}, SIGNED * BY_GROUP),
    "int4 with zero points": (INT4 | {"weight_zero_point": in_words(ZEROS.T).T}, SHIFTED),
    "gptq": (GPTQ, SHIFTED),
    "gptq in activation order": (
        GPTQ | {"g_idx": GROUPS.int()},
        (CODES - ZEROS[:, GROUPS]) * scales(N, 3)[:, GROUPS],
    ),
    "awq": (GPTQ | {"qweight": in_words(CODES.T, AWQ), "qzeros": in_words(ZEROS.T, AWQ)}, SHIFTED),
}


def saved(path, tensors):
    save_file({f"up.{name}": tensor.contiguous() for name, tensor in tensors.items()}, path)
    return str(path)


@pytest.mark.parametrize(("tensors", "values"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_weight_is_read_with_its_scales(tmp_path, monkeypatch, capsys, tensors, values):
    (tensor,) = tensor_files.select(saved(tmp_path / "q.safetensors", tensors))
    case = {"m": 1, "n": tensor.rows, "k": tensor.columns} | tensor.fields
    tensor_files.stage_tensors([tensor], [case], tmp_path)
    monkeypatch.setattr(operands, "STAGE", tmp_path)
    assert torch.equal(operands.weight(case, torch.device("cpu")).float(), values)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"weight": SIGNED.to(FP8)}, "it is float8_e4m3fn, with no scales in this file"),
        ({"weight": SIGNED.to(FP8), "weight_scale": scales(7, 3)}, "scales that do not fit it"),
        ({"weight": SIGNED.to(FP8), "weight_scale": scales(3)}, "scales that do not fit it"),
        ({"weight": BYTES, "weight_scale": scales(N, 3)}, "packed in an unknown way"),
        (GPTQ | {"qzeros": torch.ones(3, N // 4).int()}, "packed in an unknown way"),
        (INT4 | {"weight_shape": torch.tensor([N, K // 2])}, "not of four bits"),
        ({"weight": torch.ones(2, 4, 4), "weight_scale_inv": scales(2, 3)}, "than two dimensions"),
    ],
)
def test_a_weight_that_cannot_be_read_is_named_and_its_scales_are_not_measured(
    tmp_path, capsys, tensors, cause
):
    with pytest.raises(UsageError, match="holds no BF16"):
        tensor_files.select(saved(tmp_path / "q.safetensors", tensors))
    assert cause in capsys.readouterr().err


def test_inputs_are_split_at_commas_that_are_in_no_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b, v2.safetensors").touch()
    parts = ["a.safetensors:*.up", "b, v2.safetensors:*", "gaussian", "no/c, d.safetensors"]
    assert tensor_files.split_inputs(", ".join(parts)) == parts
