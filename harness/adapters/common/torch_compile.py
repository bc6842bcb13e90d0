"""torch.compile, with no silent way back to eager mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import Prepared


def compiled(
    function: Callable[[Tensor], Any], x: Tensor, decode: Callable[[Any], Any], library: str
) -> Prepared:
    if x.device.type != "cuda":
        return Prepared(lambda: function(x), decode, library, notes=("not compiled on a CPU",))
    return Prepared(bind_compiled(function, x), decode, library, per_shape=True)


def bind_compiled(
    function: Callable[[Tensor], Any], x: Tensor, backend: Any = "inductor"
) -> Callable[[], Any]:
    # Otherwise a second shape gets a slower, dynamic kernel, and a ninth gets none.
    torch.compiler.reset()
    kernel = torch.compile(function, dynamic=False, fullgraph=True, backend=backend)
    return lambda: kernel(x)
