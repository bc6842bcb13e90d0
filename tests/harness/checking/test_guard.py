"""What a user's code changes in its process cannot alter a verdict, or another cell."""

import shlex
import sys
import time

import pytest
import torch

from narrowbench.harness.checking.guard import Guard
from narrowbench.harness.judges import WrongResultError, accuracy, dense
from narrowbench.harness.records.text import error_text, harmless
from tests.support import ON_CPU, ROOT, narrowbench, records


@pytest.fixture
def guard():
    guard = Guard()
    yield guard
    guard.restore()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.linalg, "vector_norm"),
        (torch, "equal"),
        (torch.cuda, "synchronize"),
        (torch.Tensor, "all"),
        (torch.Tensor, "__le__"),
        (time, "perf_counter"),
        (dense, "errors"),
        (dense, "EXACT"),
        (dense.DenseJudge, "__call__"),
        (accuracy.Errors, "excess_over"),
    ],
)
def test_a_replaced_function_is_put_back_and_named(guard, owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *_: None)
    (replaced,) = guard.restore()
    assert replaced.endswith(f".{name}")
    assert getattr(owner, name) == real


def test_tables_code_and_hidden_builtins_are_put_back(guard):
    limits, code = dense.ROUNDING[torch.bfloat16], accuracy.calc_diff.__code__
    dense.ROUNDING[torch.bfloat16] = limits.times(1e9)
    accuracy.calc_diff.__code__ = (lambda x, y: 0).__code__
    accuracy.max = min
    assert len(guard.restore()) == 3
    assert (dense.ROUNDING[torch.bfloat16], accuracy.calc_diff.__code__) == (limits, code)
    assert not hasattr(accuracy, "max")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: torch.set_autocast_enabled("cpu", True), "autocast"),
        (lambda: torch.set_default_dtype(torch.float64), "default dtype"),
        (lambda: torch.overrides.BaseTorchFunctionMode().__enter__(), "function modes"),
    ],
)
def test_a_setting_that_alters_other_code_is_undone_and_is_a_fault(guard, change, named):
    change()
    guard.restore()
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    with pytest.raises(WrongResultError, match=named):
        guard.require_no_fault()


def test_flushing_subnormals_is_undone(guard):
    torch.set_flush_denormal(True)
    guard.restore()
    assert sys.float_info.min / len("two") > 0
    assert list(guard.notes) == ["changes the flushing of subnormals; that was undone"]


@pytest.mark.filterwarnings("ignore")
def test_an_overridden_operator_is_a_fault(guard):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("logit", lambda x, eps=None: x, "CPU")
        guard.restore()
    with pytest.raises(WrongResultError, match="aten/logit/CPU"):
        guard.require_no_fault()


def test_no_exception_text_can_act_on_a_terminal_or_fail_to_encode():
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    assert harmless("é\t\udce9\x1b[2J\r\u202e\n") == "é\t\\udce9\\x1b[2J\\r\\u202e\n"
    assert error_text(UnprintableError()) == "UnprintableError: <exception str() failed>"
    assert len(error_text(ValueError("x" * 10**7))) < 101_000


@pytest.mark.slow
def test_each_kernel_of_a_user_has_its_own_process_and_a_wrong_one_can_be_replayed(tmp_path):
    out, file = tmp_path / "out", ROOT / "tests/user_files/meddling_kernels.py"
    cases = ["--suite=fp8-gemm", "--suite=fp8-quant", "--shape=16x128x256", "--shape=16x256"]
    done = narrowbench("run", "torch", *cases, "--kernel", file, *ON_CPU, "--out", out)
    rows = {row["impl"]: row for row in records(out, "measurement", role="contender")}
    assert {
        impl: row["status"] for impl, row in rows.items() if row["status"] != "unsupported"
    } == {
        "torch/emulated": "ok",
        "torch/compiled": "ok",
        "meddles/not": "ok",
        "meddles/autocast": "wrong",
        "meddles/clock": "wrong",
        "meddles/norm": "wrong",
        "meddles/text": "error",
    }
    assert len({row["process"] for row in rows.values()}) == 6
    for impl, code, name in (
        ("meddles/autocast", "left-setting", "autocast"),
        ("meddles/clock", "replaces-function", "time.perf_counter"),
    ):
        assert (rows[impl]["cause"]["code"], rows[impl]["cause"]["fields"]["name"]) == (code, name)
    assert rows["meddles/text"]["reason"] == (
        "RuntimeError: no file \\udce9.json \\x1b[2J\\x9b31m\\x00 [bold]"
    )
    stored = "".join(path.read_text() for path in (*out.rglob("*.md"), *out.glob("logs/*")))
    assert not {"\x1b", "\x9b", "\x07"} & set(done.stdout + done.stderr + stored)

    cause = rows["meddles/norm"]["cause"]
    _, *command = shlex.split(cause["fields"]["replay"])
    narrowbench(*command, "--python", sys.executable, "--out", tmp_path / "again", cwd=out)
    (again,) = records(tmp_path / "again", "measurement", role="contender")
    assert (again["cause"], again["check_seed"]) == (cause, rows["meddles/norm"]["check_seed"])
