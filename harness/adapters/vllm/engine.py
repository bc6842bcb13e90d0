"""vLLM's parser and its server."""

from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters import engine
from narrowbench.harness.adapters.vllm import startup
from narrowbench.harness.adapters.vllm.tuning import VllmTiles
from narrowbench.harness.records.servers import Limits


class Vllm(engine.Engine):
    variables = engine.OFFLINE | {
        "VLLM_HOST_IP": engine.LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
        # It would ask NVIDIA's server about attention kernels. This fails at once.
        "FLASHINFER_CUBINS_REPOSITORY": "offline://",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        # Each compiles for minutes. The load warms up the shapes that it needs, and is greedy.
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    tiles = VllmTiles()

    def parse(self, arguments: list[str]) -> Any:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser(prog="vllm")
        ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
        parsed = parser.parse_args(arguments)
        parsed.model = parsed.model_tag
        return EngineArgs.from_cli_args(parsed)

    def reads_variable(self, name: str) -> bool:
        from vllm import envs

        return name in envs.environment_variables

    def configure(self, arguments: list[str]) -> Any:
        return self.parse(arguments).create_engine_config()

    def is_quantised(self, configured: Any) -> bool:
        return configured.quant_config is not None  # Configuring has read it.

    def build_model(self, configured: Any) -> torch.nn.Module:
        from vllm import distributed
        from vllm.model_executor.model_loader.utils import initialize_model

        distributed.destroy_model_parallel()  # An earlier dense model made no group for experts.
        x = torch.empty(0, dtype=configured.model_config.dtype)
        with startup.configured(configured, x), torch.device("meta"):
            model: torch.nn.Module = initialize_model(configured)
        return model

    def dummy_server(self, model: Path, port: int, key: str) -> list[str]:
        place = "--host", engine.LOOPBACK, "--port", str(port), "--api-key", key
        return ["serve", str(model), *place, "--load-format", "dummy"]

    def main(self) -> None:
        from vllm.entrypoints.cli.main import main

        main()

    def watch_loading(self, on_draw: engine.OnDraw, on_load: engine.OnLoad) -> None:
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.v1.worker.gpu_worker import Worker

        draw, load = DummyModelLoader.load_weights, Worker.load_model

        def load_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
            draw(loader, model, model_config)
            on_draw(model)

        def load_model(worker: Any, **options: Any) -> None:
            load(worker, **options)
            on_load(lambda: _limits(worker))

        DummyModelLoader.load_weights, Worker.load_model = load_weights, load_model


def _limits(worker: Any) -> Limits:
    config = worker.vllm_config
    return Limits(
        captured_tokens=config.compilation_config.max_cudagraph_capture_size or 0,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        cache_tokens=config.cache_config.kv_cache_size_tokens,
    )


ENGINE = Vllm()
