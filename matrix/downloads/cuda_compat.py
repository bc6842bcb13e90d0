"""NVIDIA's forward-compatibility libraries, which let an old driver run a later CUDA's PTX."""

import os
import platform
import tarfile
import tempfile
import zipfile
from pathlib import Path

import zstandard

from narrowbench.matrix.base.workspace import holding
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.downloads.files import download_root, fetch, has_digest
from narrowbench.matrix.runners import HostGpu

VERSION, CUDA = "595.45.04", (13, 2)
PACKAGE = f"cuda-compat-impl-{VERSION}-h676940d_0.conda"
SHA256 = "501d1ba0dff19f595f5f5de5d7683b0741aa2e33097310bb53043d7ba0f0b549"
CHANNEL_VARIABLE, _CHANNEL = "NARROWBENCH_CONDA_FORGE_URL", "https://conda.anaconda.org/conda-forge"


def is_needed(env: Environment, gpu: HostGpu | None) -> bool:
    """Say whether they may help on this GPU, or with no GPU given, on any."""
    if env.ptx_cuda is None or platform.machine() != "x86_64":
        return False
    needed = tuple(map(int, env.ptx_cuda.split(".")))
    if gpu is None:
        return needed <= CUDA
    # NVIDIA rules out GeForce cards. For the rest, a worker tries.
    return gpu.cuda is not None and gpu.cuda < needed <= CUDA and "GeForce" not in gpu.name


def package_file() -> Path:
    return download_root() / PACKAGE


def fetch_package() -> None:
    channel = os.environ.get(CHANNEL_VARIABLE, _CHANNEL).rstrip("/")
    fetch(f"{channel}/linux-64/{PACKAGE}", SHA256, package_file())


def libraries() -> Path | None:
    """Give the libraries' folder, unpacked from the package if the cache has that."""
    folder = download_root() / "cuda-compat" / VERSION
    if not folder.exists() and has_digest(package_file(), SHA256):
        folder.parent.mkdir(exist_ok=True)
        with (
            holding(folder.parent / "lock"),
            tempfile.TemporaryDirectory(dir=folder.parent) as draft,
        ):
            if not folder.exists():
                _unpack(package_file(), Path(draft))
                next(Path(draft).rglob("libcuda.so.1")).parent.rename(folder)
    return folder if folder.exists() else None


def _unpack(package: Path, folder: Path) -> None:
    with zipfile.ZipFile(package) as outer, outer.open(f"pkg-{package.stem}.tar.zst") as packed:
        stream = zstandard.ZstdDecompressor().stream_reader(packed)
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            tar.extractall(folder, filter="data")
