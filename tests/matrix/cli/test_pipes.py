"""`narrowbench ... | head`, where the reader has already left."""

import os
import subprocess

import pytest

from tests.support import ON_STUB, ROOT, start_narrowbench

STORED = ROOT / "tests/project/first_release/results"


def into_a_closed_pipe(*arguments, streams=("stdout",)):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stderr": subprocess.PIPE} | dict.fromkeys(streams, writer)
    with start_narrowbench(*arguments, text=True, **options) as command:
        os.close(writer)
        return command.communicate()[1], command.returncode


@pytest.mark.parametrize(
    "arguments", [["list"], ["--help"], ["--version"], ["report", STORED, "--format=csv"]]
)
def test_a_reader_that_leaves_is_no_error(arguments):
    said, status = into_a_closed_pipe(*arguments)
    assert (status, "pipe" in said.lower()) == (0, False), said


def test_a_failure_keeps_its_own_exit_status():
    assert into_a_closed_pipe("run", "absent", streams=["stdout", "stderr"])[1] == 2


def test_a_run_still_writes_its_report(tmp_path):
    run = ["run", "torch", *ON_STUB, "--suite=fp8-quant", "--shape=1x128", "--out", tmp_path]
    assert into_a_closed_pipe(*run, streams=["stdout", "stderr"])[1] == 0
    assert (tmp_path / "report.md").read_text().startswith("# narrowbench")
