"""FlashInfer's cubins: its precompiled TensorRT-LLM kernels, with their headers.

The wheel has the hash of each set's list, and the list has the hash of each file.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.downloads.files import download_root, fetch, has_digest
from narrowbench.matrix.runners import HostGpu

SERVER_VARIABLE = "FLASHINFER_CUBINS_REPOSITORY"  # FlashInfer's own name for a mirror.
_LIST = "checksums.txt"
_THREADS = 8


def is_needed(lock: Lock) -> bool:
    return "\nflashinfer-python==" in f"\n{lock.text}" and "\nflashinfer-cubin==" not in lock.text


def needs_kernels(gpu: HostGpu | None) -> bool:
    """Tell whether this GPU needs the kernels, which are for compute capability 10.

    Other GPUs' modules need only the headers.
    """
    return gpu is None or gpu.capability.startswith("10.")


def cubin_root() -> Path:
    return download_root() / "cubins"


@dataclass(frozen=True)
class CubinSet:
    server: str
    folder: str
    sha256: str  # Of its list.

    def files(self, *, with_kernels: bool) -> Iterator[tuple[str, str]]:
        """Give the name and the hash of each file that the list has, which must be in the cache."""
        for line in filter(str.strip, self.path(_LIST).read_text().splitlines()):
            sha256, name = line.split()
            if with_kernels or not name.endswith(".cubin"):
                yield name, sha256

    def path(self, name: str) -> Path:
        relative = PurePosixPath(self.folder, name)
        if relative.is_absolute() or ".." in relative.parts:
            raise SetupError(f"FlashInfer's list of cubins names {relative}, which leads outside")
        return cubin_root() / relative

    def is_present(self, *, with_kernels: bool) -> bool:
        """Tell whether the cache has the list, and every file of it that is needed.

        Each file was verified as it was stored, and FlashInfer verifies it again as it loads.
        """
        if not has_digest(self.path(_LIST), self.sha256):
            return False
        return all(self.path(name).exists() for name, _ in self.files(with_kernels=with_kernels))

    def fetch(self, *, with_kernels: bool) -> None:
        server = os.environ.get(SERVER_VARIABLE, self.server).rstrip("/")

        def fetch_one(name: str, sha256: str) -> None:
            fetch(f"{server}/{PurePosixPath(self.folder, name)}", sha256, self.path(name))

        fetch_one(_LIST, self.sha256)
        pool = ThreadPoolExecutor(_THREADS)
        try:
            list(pool.map(lambda file: fetch_one(*file), self.files(with_kernels=with_kernels)))
        finally:
            pool.shutdown(cancel_futures=True)

    def stored(self) -> list[Path]:
        """Give the files that the cache has of this set."""
        if not has_digest(self.path(_LIST), self.sha256):
            return []
        names = [_LIST, *(name for name, _ in self.files(with_kernels=True))]
        return list(filter(Path.exists, map(self.path, names)))
