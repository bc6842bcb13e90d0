"""FlashInfer without a GPU."""

import os
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from narrowbench.harness.adapters.flashinfer.releases import has_cubins
from narrowbench.harness.fake_gpu.launches import Launches, NoOutputError
from narrowbench.harness.records.downloads import CUBINS

# Their recipes read the cubins' headers.
_BUILT_FROM_CUBINS = (
    *("trtllm_gen_gemm", "trtllm_low_latency_gemm"),
    *("trtllm_gen_fused_moe_sm100", "trtllm_gen_routing", "moe_utils", "trtllm_gen_fmha"),
)


def _pretend_cubins(launches: Launches) -> dict[str, Any]:
    """Have an empty folder pass for the cubins, and give recipes that need nothing from it."""
    from flashinfer.jit import env, moe_utils  # noqa: F401

    env.FLASHINFER_CUBIN_DIR = env.FLASHINFER_CACHE_DIR / "no-cubins"
    env.FLASHINFER_CUBIN_DIR.mkdir(parents=True, exist_ok=True)
    os.environ[CUBINS] = str(env.FLASHINFER_CUBIN_DIR)

    def recipe(name: str, *_: Any, **__: Any) -> SimpleNamespace:
        if name == "moe_utils":  # The CuTe DSL's kernels follow, which need a driver to compile.
            raise NoOutputError("the layer, up to FlashInfer's sorting of tokens")
        load = partial(launches.jit_module, name)
        return SimpleNamespace(build_and_load=load, get_library_paths=list, get_library_path=str)

    return {f"gen_{name}_module": partial(recipe, name) for name in _BUILT_FROM_CUBINS}


def _stop_at_mla_plan(*_: Any) -> NoReturn:
    raise NoOutputError("the layer, up to FlashInfer's plan for MLA")


def set_up(launches: Launches) -> None:
    import flashinfer.autotuner
    from flashinfer.jit import core

    def build_and_load(spec: Any) -> Any:
        if not hasattr(spec, "sources"):
            raise NoOutputError("the layer, up to a kernel in FlashInfer's CuTe DSL")
        if missing := [source.name for source in spec.sources if not source.exists()]:
            raise FileNotFoundError(f"{spec.name} lacks its sources: {', '.join(missing)}")
        return launches.jit_module(spec.name)

    def choose_one(tuner: Any, name: str, runners: list[Any], *_: Any, **__: Any) -> Any:
        """Skip the autotuner, and give a stand-in kernel.

        By now the backend is loaded, and the arguments are validated.
        """
        return launches.jit_module(type(runners[0]).__name__).forward, -1

    core.JitSpec.build_and_load = build_and_load
    flashinfer.autotuner.AutoTuner.choose_one = choose_one
    # Many of its modules hold a reference to these.
    replacements: dict[str, Any] = {
        "get_compute_capability": torch.cuda.get_device_capability,
        "_get_compute_capability": torch.cuda.get_device_capability,
        "_get_fa_shared_memory_limits": _stop_at_mla_plan,
        "setup_cubin_loader": lambda library: None,
    }
    if not has_cubins():
        replacements |= _pretend_cubins(launches)
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer"):
            vars(module).update({k: v for k, v in replacements.items() if k in vars(module)})
