"""The interface of a serving engine. Each has a subclass, as `ENGINE` in its `engine.py`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles
from narrowbench.harness.records.advice_request import Phase
from narrowbench.harness.records.engine_steps import EngineJob, WantedStep
from narrowbench.harness.records.job import resolve, vendor_package
from narrowbench.harness.timing import Step

OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Of each sequence that is decoded.
_LEAST_CONTEXT, MOST_STEPS = 8, 64
# What a family's checkpoints state and the engines read, but transformers has no default for.
_UNSTATED = {
    "deepseek_v3": {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}


class Server(Protocol):
    def prefill(self, tokens: int) -> Step:
        """Give the calls for one prompt: the first queues it, and the second is the step."""

    def decode(self, sequences: int, context: int) -> Step:
        """Give the calls for a decode. The second can be made MOST_STEPS times, less one."""


class Engine(ABC):
    """What `advise --verify`, `tune` and the contract check ask of an engine."""

    variables: Mapping[str, str] = OFFLINE  # To be set before the engine is imported.
    tiles: ExpertTiles | None = None  # If `tune` can write tile files for it.

    @abstractmethod
    def parse(self, arguments: list[str]) -> Any:
        """Parse what a user types after the program's name, with the engine's own parser."""

    @abstractmethod
    def reads_variable(self, name: str) -> bool: ...

    @abstractmethod
    def configure(self, job: EngineJob, model: Path) -> Any:
        """Take a job's arguments as far as the engine can without a device."""

    @abstractmethod
    def is_quantised(self, configured: Any) -> bool:
        """Read the checkpoint's format with the engine's loader, which raises if it refuses."""

    @abstractmethod
    def start(self, job: EngineJob, model: Path) -> Server:
        """Start the whole engine in this process, on dummy weights."""


def load_engine(vendor: str) -> Engine:
    engine: Engine = resolve(f"{vendor_package(vendor)}.engine:ENGINE")
    return engine


def sizes(job: EngineJob, phase: Phase) -> list[int]:
    return [step.tokens for step in job.steps if step.phase == phase]


def prompt_tokens(step: WantedStep) -> int:
    """Give the length of each prompt that leads up to a step, or that it is."""
    return max(step.context, _LEAST_CONTEXT) if step.phase == "decode" else step.tokens


def longest_sequence(job: EngineJob) -> int:
    return max([_LEAST_CONTEXT, *map(prompt_tokens, job.steps)]) + MOST_STEPS


def most_sequences(job: EngineJob) -> int:
    return max(sizes(job, "decode"), default=1)


def largest_step(job: EngineJob) -> int:
    """Give the most tokens in one step. The prompts of a decode go in one step too."""
    prompts = (x.tokens * prompt_tokens(x) for x in job.steps if x.phase == "decode")
    return max([longest_sequence(job), *prompts])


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
