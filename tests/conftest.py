import pytest
import torch
from hypothesis import settings

from narrowbench.harness.measuring.bench import open_bench

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.engines"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def bench(request):
    return open_bench(request.param)


@pytest.fixture(scope="session", params=[pytest.param("cuda", marks=needs_gpu)])
def gpu_bench(request):
    return open_bench(request.param)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NARROWBENCH_CACHE", str(folder))
    return folder
