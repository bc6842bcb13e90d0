"""SGLang's parser and its server."""

import os
from pathlib import Path
from typing import Any

import torch

from narrowbench.harness.adapters import engine
from narrowbench.harness.adapters.common import layer_building
from narrowbench.harness.adapters.sglang import startup
from narrowbench.harness.adapters.sglang.tuning import SglangTiles
from narrowbench.harness.records.servers import Limits


class Sglang(engine.Engine):
    variables = engine.OFFLINE | {"SGLANG_HOST_IP": engine.LOOPBACK}
    tiles = SglangTiles()

    def parse(self, arguments: list[str]) -> Any:
        from sglang.srt.server_args import prepare_server_args

        if arguments[0] != "serve":
            raise ValueError(f"{arguments[0]} is not the command that takes a server's arguments")
        return prepare_server_args(arguments[1:])

    def reads_variable(self, name: str) -> bool:
        from sglang.srt.environ import envs

        return hasattr(envs, name)

    def configure(self, arguments: list[str]) -> Any:
        configured = self.parse(arguments)
        configured.resolve_once()
        return configured

    def is_quantised(self, configured: Any) -> bool:
        *_, quantisation = _loader_configs(configured)
        return quantisation is not None

    def build_model(self, configured: Any) -> torch.nn.Module:
        from sglang.srt.model_loader.loader import _initialize_model

        config, *others = _loader_configs(configured)
        x = torch.empty(0, dtype=config.dtype)
        with startup.published(configured, x), torch.device("meta"):
            model: torch.nn.Module = _initialize_model(config, *others)
        return model

    def dummy_server(self, model: Path, port: int, key: str) -> list[str]:
        place = "--host", engine.LOOPBACK, "--port", str(port), "--api-key", key
        return ["serve", "--model-path", str(model), *place, "--load-format", "dummy"]

    def main(self) -> None:
        from sglang.cli.main import main

        # torch's store would listen on every address.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = layer_building.rendezvous()
        main()

    def watch_loading(self, on_draw: engine.OnDraw, on_load: engine.OnLoad) -> None:
        from sglang.srt.model_executor.model_runner import ModelRunner
        from sglang.srt.model_loader import loader

        draw, load = loader.initialize_dummy_weights, ModelRunner.load_model

        def draw_weights(model: torch.nn.Module) -> None:
            draw(model)
            on_draw(model)

        def load_model(runner: Any) -> None:
            load(runner)
            on_load(lambda: _limits(runner))

        loader.initialize_dummy_weights, ModelRunner.load_model = draw_weights, load_model


def _loader_configs(configured: Any) -> tuple[Any, Any, Any]:
    """Give the configs of the model, of its loading and of its quantisation."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import _get_quantization_config

    model, loading = ModelConfig.from_server_args(configured), LoadConfig()
    return model, loading, _get_quantization_config(model, loading)


def _limits(runner: Any) -> Limits:
    from sglang.srt.runtime_context import get_schedule

    schedule = get_schedule()
    is_chunked = (schedule.chunked_prefill_size or 0) > 0
    return Limits(
        # Where a model has no graphs for prefill, another kind of runner stands here.
        captured_tokens=getattr(runner.prefill_cuda_graph_runner, "max_num_tokens", 0),
        step_tokens=schedule.chunked_prefill_size if is_chunked else schedule.max_prefill_tokens,
        cache_tokens=runner.max_total_num_tokens,
    )


ENGINE = Sglang()
