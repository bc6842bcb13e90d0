"""A whole engine in this process, on dummy weights, one step at a time. Each has a module with:

- `VARIABLES`, to be set before the engine is imported;
- `parse(arguments)` and `knows(variable)`, which ask the engine about what a user would type;
- `settle(job, model)`, which takes a job's arguments as far as the engine can without a device;
- `read_quantization(settled)`, which raises if its loader refuses the checkpoint's format;
- `start(job, model)`, which gives a `Server`.
"""

import json
from pathlib import Path
from typing import Protocol

from narrowbench.harness.records.engine_steps import EngineJob
from narrowbench.harness.timing import Step

OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Of each sequence that is decoded. Short ones keep attention small.
PROMPT_TOKENS, MOST_STEPS = 8, 64
# What a family's checkpoints state and the engines read, but transformers has no default for.
_UNSTATED = {
    "deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}


class Server(Protocol):
    def prefill(self, tokens: int) -> Step:
        """One prompt. Its first call queues it, and its second is the step."""

    def decode(self, sequences: int) -> Step:
        """Its second call can be made MOST_STEPS times, less one."""


def sizes(job: EngineJob, *, decode: bool) -> list[int]:
    return [step.tokens for step in job.steps if step.is_decode == decode]


def longest_sequence(job: EngineJob) -> int:
    return max([PROMPT_TOKENS, *sizes(job, decode=False)]) + MOST_STEPS


def most_sequences(job: EngineJob) -> int:
    return max(sizes(job, decode=True), default=1)


def largest_step(job: EngineJob) -> int:
    """The prompts of a decode go in one step too."""
    return max(longest_sequence(job), most_sequences(job) * PROMPT_TOKENS)


def write_model(job: EngineJob, folder: Path) -> Path:
    config = job.config
    if "architectures" not in config:
        # A built-in model has its sizes alone.
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config = AutoConfig.for_model(**config).to_dict() | {
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
            "dtype": "bfloat16",
            **_UNSTATED.get(config["model_type"], {}),
        }
    longest = max(config.get("max_position_embeddings") or 0, 2 * longest_sequence(job))
    files = job.side_files | {"config.json": config | {"max_position_embeddings": longest}}
    folder.mkdir(exist_ok=True)
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields), encoding="utf-8")
    return folder.absolute()
