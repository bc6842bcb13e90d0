"""Build the two modules of SGLang's Marlin expert layer side by side. Each takes four minutes."""

import functools
import importlib
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@functools.cache
def build_both_products_at_once() -> None:
    """Have the first product's module bring the second's, which also zeroes unused rows."""
    module: Any = importlib.import_module("sglang.kernels.ops.moe.moe_wna16_marlin")
    build = module._jit_moe_wna16_marlin_module
    if "zero_inactive_output" not in inspect.signature(build).parameters:
        return

    @functools.cache  # The timed call comes through here.
    def both(*args: Any) -> Any:
        second = inspect.signature(build).bind(*args)
        second.arguments["zero_inactive_output"] = True
        with ThreadPoolExecutor(1) as pool:
            pool.submit(build, *second.args)
            return build(*args)

    module._jit_moe_wna16_marlin_module = both
