"""sgl-kernel, which later became sglang-kernel. Its targets change from release to release."""

import importlib
from pathlib import Path
from types import ModuleType

from narrowbench.harness.adapters import version_of
from narrowbench.harness.adapters.common.device_code import require_code


def load() -> ModuleType:
    """Import sgl-kernel for its CUTLASS and FP4 kernels, or refuse a GPU that it has no code for.

    It loads one of several builds, by the GPU.
    """
    module = importlib.import_module("sgl_kernel")
    require_code(version_of("sgl_kernel"), [Path(module.common_ops.__file__)], specific=True)
    return module
