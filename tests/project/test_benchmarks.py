"""The benchmarks need a GPU to run. This much of them can be kept working without one."""

import importlib

import pytest

from benchmarks import reporting
from benchmarks.tuning import __main__ as tuning
from narrowbench.harness.adapters.user import kernels
from narrowbench.reports.results.load import load_results
from tests.support import ROOT

_MODULES = sorted(file.stem for file in ROOT.glob("benchmarks/[a-z]*.py"))


@pytest.mark.parametrize("name", [*_MODULES, "tuning.sweep", "tuning.vendor_tuner"])
def test_each_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_a_planted_kernel_loads_from_outside_a_users_folder():
    adapter = kernels.load("benchmarks.planted.subjects.mx_cast_torch:kernel")
    assert adapter.is_users


def test_the_reporting_benchmark_makes_results_that_load(tmp_path):
    reporting._write_results(tmp_path, 500, 2)
    assert len(load_results([tmp_path]).measurements) == 500


def test_the_sample_of_the_vendors_grid_has_each_shape_of_tile_once():
    groups = tuning.shared_code("vllm", "fp8-block", tuning.vendors_grid("vllm", "fp8-block"))
    sample = tuning.stratified(groups)
    assert (len(groups), len(sample)) == (320, 40)
    assert len({(tile.m, tile.n, tile.k, tile.warps) for tile in sample}) == 40
