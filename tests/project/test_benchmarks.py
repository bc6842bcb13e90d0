"""The benchmarks need a GPU to run. This much of them can be kept working without one."""

import importlib

import pytest

from benchmarks import reporting
from narrowbench.reports.results.load import load_results
from tests.support import ROOT


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("benchmarks/[a-z]*.py")))
def test_each_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_reporting_benchmark_makes_results_that_load(tmp_path):
    reporting._write_results(tmp_path, 500, 2)
    assert len(load_results([tmp_path]).measurements) == 500
