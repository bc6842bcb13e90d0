"""FlashInfer without a GPU."""

import sys
from typing import Any

import torch

from narrowbench.harness.worker.contract.launches import Launches


def set_up(launches: Launches) -> None:
    import flashinfer.autotuner
    from flashinfer.jit import core

    def build_and_load(spec: Any) -> Any:
        if missing := [source.name for source in spec.sources if not source.exists()]:
            raise FileNotFoundError(f"{spec.name} lacks its sources: {', '.join(missing)}")
        return launches.jit_module(spec.name)

    def choose_one(tuner: Any, name: str, runners: list[Any], *_: Any, **__: Any) -> Any:
        """By now the backend is loaded, and the arguments are validated."""
        return launches.jit_module(type(runners[0]).__name__).forward, -1

    core.JitSpec.build_and_load = build_and_load
    flashinfer.autotuner.AutoTuner.choose_one = choose_one
    # Many of its modules hold a reference to these.
    replacements = {
        "get_compute_capability": torch.cuda.get_device_capability,
        "setup_cubin_loader": lambda library: None,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer"):
            vars(module).update({k: v for k, v in replacements.items() if k in vars(module)})
