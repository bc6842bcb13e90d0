"""What worked at fb595ac goes on working.

first_release/ holds a CPU run that fb595ac made, a program that uses its public
calls, and in exports.json the digests of the rows that it exported from that run and from each
published one. None of them is ever made again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.render import render
from narrowbench.reports.results.files import run_file, run_folders
from tests.support import ROOT, text_of
from tests.support.digests import digest_of, rows_of

KEPT = Path(__file__).with_name("first_release")
EXPORTS = json.loads((KEPT / "exports.json").read_text())
PUBLISHED_THEN = [
    folder
    for folder in run_folders(ROOT / "reports/published")
    if json.loads(text_of(run_file(folder)))["run"] in EXPORTS["runs"]
]


@pytest.mark.parametrize("folder", [KEPT / "results", *PUBLISHED_THEN], ids=lambda f: f.name)
def test_stored_results_export_the_rows_that_they_did(folder):
    report = open_report([folder], [])
    (run,) = report.results.runs
    for format, digest in EXPORTS["runs"][run].items():
        assert digest_of(rows_of(format, render(report, format)), EXPORTS["columns"]) == digest


@pytest.mark.slow
@pytest.mark.parametrize("part", ["reading", "measuring"])
def test_a_program_written_for_it_still_runs(tmp_path, part):
    program = [sys.executable, KEPT / "public_calls.py", part, sys.executable, "-m", "narrowbench"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(program, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
