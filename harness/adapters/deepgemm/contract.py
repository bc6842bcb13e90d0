"""DeepGEMM without a GPU. vLLM and SGLang each ship their own."""

import importlib

from narrowbench.harness.fake_gpu.launches import Launches


def set_up(launches: Launches, name: str) -> None:
    module = importlib.import_module(name)
    launches.bind_native(module, "set_pdl")
    launches.bind_native(module, "fp8_gemm_nt")
    launches.bind_native(module, "transform_sf_into_required_layout", lambda sf, *_, **__: sf)
