"""vLLM's own engine, with its scheduler."""

import itertools
import json
import random
from functools import partial
from pathlib import Path
from typing import Any

from narrowbench.harness.adapters import servers
from narrowbench.harness.adapters.servers.routing import spread_routing
from narrowbench.harness.records.engine_steps import EngineJob
from narrowbench.harness.timing import Step

VARIABLES = servers.OFFLINE | {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # It would ask NVIDIA's server whether attention kernels can be downloaded. This fails at once.
    "FLASHINFER_CUBINS_REPOSITORY": "offline://",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that the profiler sees the steps.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_CACHE_BYTES = 2 << 30


def parse(arguments: list[str]) -> Any:
    """What follows `vllm`."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(arguments)
    parsed.model = parsed.model_tag
    return EngineArgs.from_cli_args(parsed)


def knows(variable: str) -> bool:
    from vllm import envs

    return variable in envs.environment_variables


def settle(job: EngineJob, model: Path) -> Any:
    # Compiling the model would take minutes, and changes none of the measured kernels.
    graphs = {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": servers.sizes(job, decode=True) or [1],
    }
    arguments = [
        *("serve", str(model), "--load-format", "dummy", "--skip-tokenizer-init"),
        *("--kv-cache-memory-bytes", str(_CACHE_BYTES)),
        *(
            "--gpu-memory-utilization",
            "0.01",
        ),  # It would want that share free, among other engines.
        *("--max-model-len", str(servers.longest_sequence(job))),
        *("--max-num-seqs", str(servers.most_sequences(job))),
        *("--max-num-batched-tokens", str(servers.largest_step(job))),
        *("--compilation-config", json.dumps(graphs)),
        # With either of these, one call would not be one whole step.
        *("--no-async-scheduling", "--no-enable-prefix-caching"),
        *["--no-enable-flashinfer-autotune"] * (not job.autotunes),
    ]
    return parse([*arguments, *job.loading, *job.arguments]).create_engine_config()


def read_quantization(settled: Any) -> None:
    """Check that settling has read the format. It has raised if the loader refuses it."""
    if settled.quant_config is None:
        raise ValueError("the engine takes it for an unquantised model")


def start(job: EngineJob, model: Path) -> servers.Server:
    from vllm.model_executor.kernels import linear
    from vllm.v1.engine.llm_engine import LLMEngine

    # Uncompiled, it would pad a step to 17 tokens, and so run other kernels than a server does.
    for name in (name for name in vars(linear) if name.startswith("PerTensorTorch")):
        getattr(linear, name).get_output_padding = lambda self: None
    engine = LLMEngine.from_vllm_config(settle(job, model), disable_log_stats=True)
    engine.apply_model(spread_routing)
    return _Server(engine)


class _Server:
    def __init__(self, engine: Any) -> None:
        self._engine, self._names, self._random = engine, itertools.count(), random.Random(0)

    def prefill(self, tokens: int) -> Step:
        return partial(self._queue, 1, tokens, 1), partial(self._step, 1)

    def decode(self, sequences: int) -> Step:
        self._queue(sequences, servers.PROMPT_TOKENS, servers.MOST_STEPS)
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
