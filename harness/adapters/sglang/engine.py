"""SGLang's model runner, driven as its own one-batch benchmark does: with no scheduler."""

import os
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters import engine
from narrowbench.harness.adapters.common import layer_building
from narrowbench.harness.adapters.common.dummy_routing import spread_routing
from narrowbench.harness.adapters.sglang.tuning import SglangTiles
from narrowbench.harness.records.engine_steps import EngineJob
from narrowbench.harness.timing import Step


class Sglang(engine.Engine):
    variables = engine.OFFLINE | {"SGLANG_HOST_IP": "127.0.0.1"}
    tiles = SglangTiles()

    def parse(self, arguments: list[str]) -> Any:
        from sglang.srt.server_args import prepare_server_args

        if arguments[0] != "serve":
            raise ValueError(f"{arguments[0]} is not the command that takes a server's arguments")
        return prepare_server_args(arguments[1:])

    def reads_variable(self, name: str) -> bool:
        from sglang.srt.environ import envs

        return hasattr(envs, name)

    def configure(self, job: EngineJob, model: Path) -> Any:
        sequences = engine.most_sequences(job)
        cached = max(
            engine.longest_sequence(job),
            sequences * 2 * engine.MOST_STEPS,
            engine.largest_step(job),
        )
        captured = [
            str(step.tokens) for step in job.steps if step.is_captured and step.phase == "prefill"
        ]
        arguments = [
            *(
                "serve",
                "--model-path",
                str(model),
                "--load-format",
                "dummy",
                "--skip-tokenizer-init",
            ),
            *("--max-total-tokens", str(2 * cached), "--max-running-requests", str(sequences)),
            *("--mem-fraction-static", "0.98"),  # It would want the rest free, among other engines.
            *("--context-length", str(engine.longest_sequence(job))),
            *("--cuda-graph-bs-decode", *map(str, engine.sizes(job, "decode") or [1])),
            *("--sampling-backend", "pytorch", "--disable-radix-cache"),
            *["--disable-flashinfer-autotune"] * (not job.autotunes),
        ]
        if captured:
            arguments += ["--cuda-graph-bs-prefill", *captured]
        else:
            arguments += ["--cuda-graph-backend-prefill", "disabled"]
        configured = self.parse([*arguments, *job.loading, *job.arguments])
        configured.resolve_once()
        return configured

    def is_quantised(self, configured: Any) -> bool:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader.loader import _get_quantization_config

        model = ModelConfig.from_server_args(configured)
        return _get_quantization_config(model, LoadConfig()) is not None

    def start(self, job: EngineJob, model: Path) -> engine.Server:
        from sglang.benchmark import one_batch

        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = layer_building.rendezvous()
        arguments = self.configure(job, model)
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
        return _SglangServer(runner, one_batch.prepare_synthetic_inputs_for_latency_test)


class _SglangServer:
    def __init__(self, runner: Any, make_requests: Any) -> None:
        self._runner, self._make_requests = runner, make_requests
        self._requests: Any = None

    def prefill(self, tokens: int) -> Step:
        return lambda: self._queue(1, tokens), lambda: self._runner.extend(self._requests)

    def decode(self, sequences: int, context: int) -> Step:
        self._queue(sequences, context)
        newest, _, batch = self._runner.extend(self._requests)

        def step() -> None:
            nonlocal newest
            newest, _ = self._runner.decode(newest, batch)

        return bool, step

    def _queue(self, count: int, length: int) -> None:
        self._runner.clear()
        self._requests = self._make_requests(count, length)


ENGINE = Sglang()
