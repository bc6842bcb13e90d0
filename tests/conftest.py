import gc
import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.engines"]

# No test may reach a real download server. One that fetches starts its own.
os.environ["NARROWBENCH_CONDA_FORGE_URL"] = os.environ["FLASHINFER_CUBINS_REPOSITORY"] = "none:"
os.environ["TEST_PYTHON"] = sys.executable  # For tests/support/stub-python.
if "PYTEST_XDIST_WORKER" in os.environ:
    # Every core has its own tests, so more threads would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Page faults are slow in a virtual machine, so child processes take large pages and keep them.
_MALLOC = "hugetlb=1", f"mmap_threshold={2**25}", f"trim_threshold={2**28}"
os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{x}" for x in _MALLOC))

# Tests that share one of these fixtures share an engine or a run, so they run in one process.
GROUPS = {
    "small": "engines",
    "installed": "installs",
    "image_id": "images",
    "cluster": "slurm",
    "browser": "browser",
    "real_run": "real run",
}


@pytest.hookimpl(tryfirst=True)  # Selecting and distributing both read these marks.
def pytest_collection_modifyitems(items):
    for item in items:
        for group in {GROUPS[name] for name in item.fixturenames if name in GROUPS}:
            # Apptainer shares nothing with the other engines, and its tests take as long as theirs.
            is_apart = group == "engines" and "apptainer" in item.name
            item.add_marker(pytest.mark.xdist_group("apptainer" if is_apart else group))
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spare the collector the imported modules. It took a fifth of some tests' time."""
    gc.freeze()
    gc.set_threshold(50_000)


def _open_bench(device):
    import torch

    from narrowbench.harness.measuring.bench import open_bench

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    bench = open_bench(device)
    gc.freeze()  # As a worker does: the check walks every object that the collector knows.
    return bench


# Two processes on one GPU would spoil each other's times.
CUDA = pytest.param("cuda", marks=pytest.mark.xdist_group("gpu"))


@pytest.fixture(scope="session", params=["cpu", CUDA])
def bench(request):
    return _open_bench(request.param)


@pytest.fixture(scope="session", params=[CUDA])
def gpu_bench(request):
    return _open_bench(request.param)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NARROWBENCH_CACHE", str(folder))
    return folder


@pytest.fixture
def kept_jit_cache(private_cache, pytestconfig, monkeypatch):
    """Triton's cache holds absolute paths, so it is of use only if the folder stays the same."""
    monkeypatch.setenv("NARROWBENCH_CACHE", str(pytestconfig.cache.mkdir("narrowbench")))
