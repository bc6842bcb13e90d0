"""One launch of the sweep, as a task in vLLM's environment: a server, and `vllm bench serve`."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters.engine import OFFLINE
from narrowbench.harness.records.servers import ServerJob
from narrowbench.harness.worker.serving.load import SPREAD
from narrowbench.harness.worker.serving.server import Server

# For each user, in two runs. The first compiles kernels: the client's own warm-up repeats a prompt.
_REQUESTS = 2, 8
_RESULT = "result.json"


def served(job: dict[str, Any], model: str, traffic: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Give the client's figures. The server ends with this worker."""
    server, (users,) = asyncio.run(_ready(ServerJob(**job), Path(model))), traffic["users"]
    options = {
        "base-url": server.url,
        "model": model,
        "dataset-name": "random",
        "random-input-len": traffic["prompt_tokens"],
        "random-output-len": traffic["output_tokens"],
        "random-range-ratio": SPREAD,
        "temperature": 0,
        "max-concurrency": users,
        "result-filename": _RESULT,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--save-result"]
    command += [f"--{name}={value}" for name, value in options.items()]
    variables = os.environ | OFFLINE | {"OPENAI_API_KEY": server.key}
    for seed, each in enumerate(_REQUESTS):  # With one seed, the prefix cache would help.
        own = f"--seed={seed}", f"--num-prompts={each * users}"
        subprocess.run([*command, *own], env=variables, check=True)
    result = json.loads(Path(_RESULT).read_bytes())
    if result["failed"]:  # It exits with 0, and gives the rate of the others.
        raise RuntimeError(f"{result['failed']} requests failed: {server.process.first_error()}")
    yield {
        "tokens_per_second": round(result["output_throughput"], 1),
        "first_token_ms": round(result["median_ttft_ms"], 1),
        "token_ms": round(result["median_tpot_ms"], 2),
    }


async def _ready(job: ServerJob, model: Path) -> Server:
    server = Server(job, model, Path.cwd())
    await server.until_ready()
    await server.client.close()
    return server
