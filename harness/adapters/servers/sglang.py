"""SGLang's model runner, driven as its own one-batch benchmark does: with no scheduler."""

import os
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters import engines, servers
from narrowbench.harness.adapters.servers.routing import spread_routing
from narrowbench.harness.records.engine_steps import EngineJob
from narrowbench.harness.timing import Step

VARIABLES = servers.OFFLINE | {"SGLANG_HOST_IP": "127.0.0.1"}


def parse(arguments: list[str]) -> Any:
    """What follows `sglang`."""
    from sglang.srt.server_args import prepare_server_args

    if arguments[0] != "serve":
        raise ValueError(f"{arguments[0]} is not the command that takes a server's arguments")
    return prepare_server_args(arguments[1:])


def knows(variable: str) -> bool:
    from sglang.srt.environ import envs

    return hasattr(envs, variable)


def settle(job: EngineJob, model: Path) -> Any:
    sequences = servers.most_sequences(job)
    cached = max(servers.longest_sequence(job), sequences * 2 * servers.MOST_STEPS)
    captured = [str(step.tokens) for step in job.steps if step.is_captured and not step.is_decode]
    arguments = [
        *("serve", "--model-path", str(model), "--load-format", "dummy", "--skip-tokenizer-init"),
        *("--max-total-tokens", str(2 * cached), "--max-running-requests", str(sequences)),
        *("--mem-fraction-static", "0.98"),  # It would want the rest free, among other engines.
        *("--context-length", str(servers.longest_sequence(job))),
        *("--cuda-graph-bs-decode", *map(str, servers.sizes(job, decode=True) or [1])),
        *("--sampling-backend", "pytorch", "--disable-radix-cache"),
        *["--disable-flashinfer-autotune"] * (not job.autotunes),
    ]
    if captured:
        arguments += ["--cuda-graph-bs-prefill", *captured]
    else:
        arguments += ["--cuda-graph-backend-prefill", "disabled"]
    settled = parse([*arguments, *job.loading, *job.arguments])
    settled.resolve_once()
    return settled


def read_quantization(settled: Any) -> None:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import _get_quantization_config

    if _get_quantization_config(ModelConfig.from_server_args(settled), LoadConfig()) is None:
        raise ValueError("the engine takes it for an unquantised model")


def start(job: EngineJob, model: Path) -> servers.Server:
    from sglang.benchmark import one_batch

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = engines.rendezvous()
    arguments = settle(job, model)
    one_batch._set_envs_and_config(arguments)
    ports = one_batch.PortArgs.init_new(arguments)
    one_batch.publish(
        arguments, role="scheduler", ranks=one_batch.SpawnRanks(world_rank=0, gpu_id=0)
    )
    one_batch._init_process_global_configs()
    # It asks for a tokenizer whatever the flags say, and the model has none.
    one_batch.get_tokenizer = lambda *args, **options: None
    runner, _ = one_batch.load_model(arguments, ports, 0, 0)
    spread_routing(runner.torch_runner.model)
    return _Server(runner, one_batch.prepare_synthetic_inputs_for_latency_test)


class _Server:
    def __init__(self, runner: Any, make_requests: Any) -> None:
        self._runner, self._make_requests = runner, make_requests
        self._requests: Any = None

    def prefill(self, tokens: int) -> Step:
        return lambda: self._queue(1, tokens), lambda: self._runner.extend(self._requests)

    def decode(self, sequences: int) -> Step:
        self._queue(sequences, servers.PROMPT_TOKENS)
        newest, _, batch = self._runner.extend(self._requests)

        def step() -> None:
            nonlocal newest
            newest, _ = self._runner.decode(newest, batch)

        return bool, step

    def _queue(self, count: int, length: int) -> None:
        self._runner.clear()
        self._requests = self._make_requests(count, length)
