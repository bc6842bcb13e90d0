"""A command line that cannot start must say so."""

from dataclasses import replace

import pytest

from narrowbench.reports.analysis.advice.memory import weight_bytes
from tests.matrix.advice.races import H100, QWEN, plan, race

QWEN_DENSE, QWEN_EXPERT = (5120 + 4096) * 2048, 3 * 768 * 2048


@pytest.mark.parametrize(
    ("model", "sharing", "expected"),
    [
        (QWEN, {}, 48 * (QWEN_DENSE + 128 * QWEN_EXPERT)),
        (QWEN, {"tp_sizes": [2]}, 24 * (QWEN_DENSE + 128 * QWEN_EXPERT)),
        (QWEN, {"tp_sizes": [2], "ep_sizes": [2]}, 24 * (QWEN_DENSE + 128 * QWEN_EXPERT)),
        ("gpt-oss-20b", {}, 24 * 32 * 3 * 2880 * 2880 // 2),  # Its BF16 layers are not measured.
    ],
)
def test_the_weights_are_one_gpus_share(model, sharing, expected):
    assert weight_bytes(plan(model, **sharing).question.layers) == expected


@pytest.mark.parametrize(("gib", "fits"), [(24, False), (34, False), (35, True), (None, True)])
def test_a_model_that_leaves_no_room_is_flagged_above_its_command_line(tmp_path, gib, fits):
    gpu = replace(H100, memory_bytes=gib and gib << 30)
    found = race(tmp_path, {}, plan(quick=True), gpu=gpu)
    opening = found.text.partition("vllm serve")[0]
    assert ("This model does not fit at TP 1" not in opening) == fits
    assert fits or f"take at least 29.0 GiB of each GPU, which has {gib}.0." in opening
    assert found.json["memory_bytes"] == gpu.memory_bytes


@pytest.mark.parametrize(("tp_size", "fits"), [(1, False), (4, True)])
def test_bf16_layers_count_although_no_flag_is_measured_for_them(tmp_path, tp_size, fits):
    order = plan("meta-llama/Llama-3.3-70B-Instruct", quick=True, tp_sizes=[tp_size])
    found = race(tmp_path, {}, order, gpu=replace(H100, memory_bytes=80 << 30))
    assert ("This model does not fit" not in found.text) == fits
    assert found.json["model_bytes"] == pytest.approx(2 * 70.55e9 / tp_size, rel=0.001)
