"""Helpers compile the dense layers that a server would compile one at a time."""

from dataclasses import replace

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix import cli
from narrowbench.matrix.execution import supervisor
from narrowbench.matrix.planning.served_shapes import served_cells
from tests.matrix.advice.races import plan
from tests.support import ON_CPU, contenders

SERVERS = {"traffic": Traffic(users=[32])}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_block_fp8_weight_gets_every_size_of_tile_that_is_not_timed(engine):
    spec = plan(envs=[engine], servers=SERVERS)
    served = served_cells(spec.question, spec.plan)
    assert {(x.op, x.impl) for x in served} == {("fp8-linear", f"{engine}/default")}
    sizes = {16, 48, *range(64, 4096, 64)} - {1024}
    shapes = [(m, n, k) for m in sizes for n, k in ((5120, 2048), (2048, 4096))]
    assert sorted(tuple(map(x.case.get, "mnk")) for x in served) == sorted(shapes)


def test_vllms_mxfp4_experts_get_both_kernels_of_each_32_tokens():
    spec = plan("gpt-oss-20b", envs=["vllm", "sglang"], servers=SERVERS)
    served = served_cells(spec.question, spec.plan)
    assert {(x.op, x.impl, x.case["format"]) for x in served} == {("moe", "vllm/default", "mxfp4")}
    timed = {32, 1024, 4096}
    assert len(served) == 256 - len(timed)
    kernels = {(-(-m // 32), m % 16 == 0) for m in (*timed, *(x.case["m"] for x in served))}
    assert kernels == {(-(-m // 32), m % 16 == 0) for m in range(1, 4097)}


def test_lone_layers_and_other_formats_get_none():
    for spec in (plan(), plan("Llama-3.1-8B", servers=SERVERS)):
        assert served_cells(spec.question, spec.plan) == []


@pytest.mark.slow
def test_helpers_compile_them_even_if_the_timed_cells_are_compiled(tmp_path, monkeypatch, capsys):
    def at_other_sizes(question, cells):
        (*_, last) = (cell for cell in cells if cell.role == "contender")
        return [replace(last, case={**last.case, "m": m}) for m in range(100, 120)]

    shapes = [f"--shape={m}x128x128" for m in (1, 2, 3, 4)]
    options = ["--suite=fp8-gemm", "--impl=torch/emulated", *shapes, "--jobs=2", "-v", *ON_CPU]
    assert cli.main(["run", "torch", *options, "--out", str(tmp_path / "earlier")]) == 0
    monkeypatch.setattr(supervisor, "served_cells", at_other_sizes)
    assert cli.main(["run", "torch", *options, "--out", str(tmp_path / "out")]) == 0
    assert "compiled 20 of 20 cells" in capsys.readouterr().err
    assert {row["case"]["m"] for row in contenders(tmp_path / "out")} == {1, 2, 3, 4}
