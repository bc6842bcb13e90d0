"""What passes between the host and a worker that starts a whole engine, for `advise --verify`."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class WantedStep:
    tokens: int
    is_decode: bool
    is_captured: bool  # By a server, in a CUDA graph.
    kernels: list[str]  # All that the measured layers launched.
    main_kernels: list[str]  # The longest of each layer.


@dataclass(frozen=True, kw_only=True)
class EngineJob:
    vendor: str
    config: dict[str, Any]  # For config.json.
    side_files: dict[str, Any]
    arguments: list[str]
    variables: dict[str, str]
    steps: list[WantedStep]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "EngineJob":
        return replace(cls(**fields), steps=[WantedStep(**step) for step in fields["steps"]])


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    tokens: int
    wall_us: float
    device_us: float
    layers_us: float  # The part of that in the measured layers' kernels.
    missing_kernels: list[str]
