"""The interface of a serving engine. Each has a subclass, as `ENGINE` in its `engine.py`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles
from narrowbench.harness.records.job import resolve, vendor_package
from narrowbench.harness.records.servers import Limits

LOOPBACK = "127.0.0.1"
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
OFFLINE["TIKTOKEN_ENCODINGS_BASE"] = os.devnull  # Or gpt-oss's chat vocabulary is downloaded.

# Gets the model once its dummy weights are drawn, before the engine lays them out for its kernels.
OnDraw = Callable[[torch.nn.Module], None]
# Gets a function that reads the engine's limits once it is serving.
OnLoad = Callable[[Callable[[], Limits]], None]


class Engine(ABC):
    """What `advise`, `tune` and the contract check ask of an engine.

    Its server must have OpenAI's /v1/completions and /health, and hold the GPU in a process that
    multiprocessing has spawned.
    """

    variables: Mapping[str, str] = OFFLINE  # To be set before the engine is imported.
    tiles: ExpertTiles | None = None  # If `tune` can write tile files for it.

    @abstractmethod
    def parse(self, arguments: list[str]) -> Any:
        """Parse what a user types after the program's name, with the engine's own parser."""

    @abstractmethod
    def reads_variable(self, name: str) -> bool: ...

    @abstractmethod
    def configure(self, arguments: list[str]) -> Any:
        """Take such arguments as far as the engine can without a device."""

    @abstractmethod
    def is_quantised(self, configured: Any) -> bool:
        """Read the checkpoint's format with the engine's loader, which raises if it refuses."""

    @abstractmethod
    def build_model(self, configured: Any) -> torch.nn.Module:
        """Build the model on the meta device. That reads fields which configuring does not."""

    @abstractmethod
    def dummy_server(self, model: Path, port: int, key: str) -> list[str]:
        """Give the arguments that serve a model on dummy weights, to this machine and this key."""

    @abstractmethod
    def main(self) -> None:
        """Run the engine's own program on `sys.argv`."""

    @abstractmethod
    def watch_loading(self, on_draw: OnDraw, on_load: OnLoad) -> None:
        """Have both called in this process, if it loads the model."""


def load_engine(vendor: str) -> Engine:
    engine: Engine = resolve(f"{vendor_package(vendor)}.engine:ENGINE")
    return engine
