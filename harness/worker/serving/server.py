"""An engine's server on dummy weights, and a client for it."""

import asyncio
import os
import time
from pathlib import Path

from narrowbench.harness.adapters.engine import LOOPBACK, load_engine
from narrowbench.harness.records.job import WAITING_FILE
from narrowbench.harness.records.servers import ServerFacts, ServerJob
from narrowbench.harness.records.tiles import write_tile_files
from narrowbench.harness.worker.serving.client import Client
from narrowbench.harness.worker.serving.dummy_model import write_model
from narrowbench.harness.worker.serving.process import ServerProcess, free_port, new_key
from narrowbench.harness.worker.standby import await_turn

_POLL_S = 0.2
_TILES = "tiles"  # Within the server's working folder.


class Server:
    def __init__(self, job: ServerJob, model: Path, folder: Path) -> None:
        """Start it, in a new folder within the worker's. The model's files go to `model`."""
        engine, self._worker_folder = load_engine(job.vendor), folder
        (folder := folder / "server").mkdir()
        vocabulary, port = write_model(job.files, model), free_port(LOOPBACK)
        self.url, self.key = f"http://{LOOPBACK}:{port}", new_key()
        command = [job.vendor, *engine.dummy_server(model, port, self.key), *job.arguments]
        variables = {**engine.variables, **job.variables}
        if engine.tiles:
            # `tune` tells its user to export this, and the default must not get those tiles.
            os.environ.pop(engine.tiles.variable, None)
            if job.tile_files:
                write_tile_files(job.tile_files, folder / _TILES)
                variables[engine.tiles.variable] = _TILES
        self.process = ServerProcess(command, variables, folder)
        self.client = Client(self.url, self.key, vocabulary)

    def hold(self) -> None:
        """Wait for its turn on the GPU. That wait is no part of its start-up time."""
        while self.process.is_running and not (self._worker_folder / WAITING_FILE).exists():
            time.sleep(_POLL_S)
        since = time.monotonic()
        await_turn(self._worker_folder)
        self.process.started += time.monotonic() - since

    async def until_ready(self) -> ServerFacts:
        while not await self.client.is_ready():
            self.process.require_running()
            await asyncio.sleep(_POLL_S)
        start_s = round(time.monotonic() - self.process.started, 1)
        return ServerFacts(**await self.process.ask("ready"), start_s=start_s)
