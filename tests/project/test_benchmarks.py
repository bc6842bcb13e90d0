"""The benchmarks need a GPU to run. This much of them can be kept working without one."""

import importlib
import json

import pytest

from benchmarks import reporting
from benchmarks.flag_sweep import __main__ as flag_sweep
from benchmarks.tuning import __main__ as tuning
from narrowbench.harness.adapters.user import kernels
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.reports.analysis.advice.server_results import launch_name
from narrowbench.reports.results.load import load_results
from tests.support import ROOT

_MODULES = sorted(file.stem for file in ROOT.glob("benchmarks/[a-z]*.py"))
_TASKS = ["tuning.sweep", "tuning.vendor_tuner", "flag_sweep.vendor_client"]


@pytest.mark.parametrize("name", [*_MODULES, *_TASKS])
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


def test_the_advised_line_is_set_against_the_sweep_without_adding_to_its_time():
    swept = flag_sweep.grid(load_engines().engines["vllm"], {"--moe-backend": "deep_gemm"})
    advised = {"--moe-backend": "marlin"}
    names = [launch_name("vllm", choices) for choices in swept]
    launches = {name: {"tokens_per_second": 1000, "s": 100} for name in names}
    launches[names[3]] = {"failure": "out of memory", "s": 50}
    launches[names[4]]["tokens_per_second"] = 2000
    launches["vllm/moe-backend=marlin"] = {"tokens_per_second": 1900, "s": 100}
    assert flag_sweep.verdict({"launches": launches, "advise_s": 250}, swept, advised) == {
        "advised": "vllm/moe-backend=marlin",
        "sweeps_best": names[4],
        "advised_behind": 0.05,
        "sweep_s": 750,
        "speedup": 3,
    }


def test_a_sweep_in_which_no_launch_served_gives_no_speedup():
    launches = {"vllm/default": {"failure": "no device", "s": 12}}
    with pytest.raises(SystemExit, match="No launch of the sweep served"):
        flag_sweep.verdict({"launches": launches, "advise_s": 250}, [{}], {})


def test_the_sweep_has_eight_launches_and_half_of_them_take_the_backend():
    swept = flag_sweep.grid(load_engines().engines["vllm"], {"--linear-backend": "marlin"})
    assert len({launch_name("vllm", choices) for choices in swept}) == 8
    assert [choices.get("--linear-backend") for choices in swept].count("marlin") == 4
    assert swept[0] == {}


@pytest.mark.parametrize(
    ("model", "backend", "error"),
    [
        ("Qwen3-32B-FP8", "linear-backend=merlin", "'linear-backend=merlin' is none of moe-"),
        ("Qwen3-32B-FP8", "max-num-batched-tokens=2048", "=2048' is none of moe-"),
        ("Qwen3-32B-FP8", "linear-backend=triton", "holds a sweep with another backend\n"),
        ("Llama-3.1-8B", "linear-backend=marlin", "holds a sweep with another model\n"),
    ],
)
def test_the_sweep_refuses_before_it_measures(model, backend, error, tmp_path, monkeypatch, capsys):
    figures = {"model": "Qwen3-32B-FP8", "backend": "linear-backend=marlin", "users": 32}
    (stored := tmp_path / "flag-sweep.json").write_text(text := json.dumps(figures | {"rounds": 2}))
    monkeypatch.setattr("sys.argv", ["flag_sweep", str(tmp_path), "python", model, backend])
    with pytest.raises(SystemExit, match="2"):
        flag_sweep.main()
    assert error in capsys.readouterr().err
    assert stored.read_text() == text
