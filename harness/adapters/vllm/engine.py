"""vLLM's own engine, with its scheduler."""

import itertools
import json
import random
from functools import partial
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters import engine
from narrowbench.harness.adapters.common.dummy_routing import spread_routing
from narrowbench.harness.adapters.vllm.tuning import VllmTiles
from narrowbench.harness.records.engine_steps import EngineJob
from narrowbench.harness.timing import Step

_CACHE_BYTES = 2 << 30


class Vllm(engine.Engine):
    variables = engine.OFFLINE | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        # It would ask NVIDIA's server about attention kernels. This fails at once.
        "FLASHINFER_CUBINS_REPOSITORY": "offline://",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that the profiler sees the steps.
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

    def configure(self, job: EngineJob, model: Path) -> Any:
        # Compiling the model would take minutes, and changes none of the measured kernels.
        graphs = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": engine.sizes(job, "decode") or [1],
        }
        arguments = [
            *("serve", str(model), "--load-format", "dummy", "--skip-tokenizer-init"),
            *("--kv-cache-memory-bytes", str(_CACHE_BYTES)),
            *(
                "--gpu-memory-utilization",
                "0.01",
            ),  # It would want that share free, among other engines.
            *("--max-model-len", str(engine.longest_sequence(job))),
            *("--max-num-seqs", str(engine.most_sequences(job))),
            *("--max-num-batched-tokens", str(engine.largest_step(job))),
            *("--compilation-config", json.dumps(graphs)),
            # With either of these, one call would not be one whole step.
            *("--no-async-scheduling", "--no-enable-prefix-caching"),
            *["--no-enable-flashinfer-autotune"] * (not job.autotunes),
        ]
        return self.parse([*arguments, *job.loading, *job.arguments]).create_engine_config()

    def is_quantised(self, configured: Any) -> bool:
        return configured.quant_config is not None  # Configuring has read it.

    def start(self, job: EngineJob, model: Path) -> engine.Server:
        from vllm.model_executor.kernels import linear
        from vllm.v1.engine.llm_engine import LLMEngine

        # Uncompiled, it would pad a step to 17 tokens, and so run other kernels than a server does.
        for name in (name for name in vars(linear) if name.startswith("PerTensorTorch")):
            getattr(linear, name).get_output_padding = lambda self: None
        started = LLMEngine.from_vllm_config(self.configure(job, model), disable_log_stats=True)
        started.apply_model(spread_routing)
        return _VllmServer(started)


class _VllmServer:
    def __init__(self, engine: Any) -> None:
        self._engine, self._names, self._random = engine, itertools.count(), random.Random(0)

    def prefill(self, tokens: int) -> Step:
        return partial(self._queue, 1, tokens, 1), partial(self._step, 1)

    def decode(self, sequences: int, context: int) -> Step:
        self._queue(sequences, context, engine.MOST_STEPS)
        self._step(sequences)
        return bool, partial(self._step, sequences)

    def _queue(self, count: int, length: int, outputs: int) -> None:
        from vllm import SamplingParams

        while self._engine.has_unfinished_requests():
            self._engine.step()
        vocabulary = range(self._engine.model_config.get_vocab_size())
        for name in itertools.islice(self._names, count):
            self._engine.add_request(
                str(name),
                {"prompt_token_ids": self._random.choices(vocabulary, k=length)},
                SamplingParams(
                    max_tokens=outputs, temperature=0, ignore_eos=True, detokenize=False
                ),
            )

    def _step(self, sequences: int) -> None:
        if (done := len(self._engine.step())) != sequences:
            raise RuntimeError(f"the engine took {done} of {sequences} sequences in one step")


ENGINE = Vllm()
