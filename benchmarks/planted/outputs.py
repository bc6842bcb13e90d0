"""Whether a fault changes an output. This shares no shape and no values with the probes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from narrowbench.harness.adapters import Adapter
from narrowbench.harness.checking.shape_probes import fitted
from narrowbench.harness.checking.trials import Subject
from narrowbench.harness.formats.elements import E2M1
from narrowbench.harness.formats.mx import decode_e8m0
from narrowbench.harness.judges.casts import Cast
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cases import Case

_SHAPES = [(128, 256, 512), (3, 128, 128), (200, 336, 1680), (513, 144, 272)]


def outputs(op: str, case: Case, adapter: Adapter, device: torch.device) -> list[list[Tensor]]:
    """The decoded values for each input. The list is empty where the kernel raises."""
    found: list[list[Tensor]] = []
    for shape in _SHAPES:
        sizes = {axis: size for axis, size in zip("mnk", shape, strict=True) if axis in case}
        wanted = {**case, **sizes, "inputs": "outliers"}
        _, problem = fitted(wanted, adapter.needs, lambda own: OPERATIONS[op].build(own, device))
        for values in _operands(problem.live_operand):
            problem.live_operand.copy_(values)
            found.append([])
            with contextlib.suppress(Exception):
                subject = Subject.prepare(adapter, problem)
                found[-1] = [x.cpu() for x in _decoded(subject.kernel.decode(subject.run()))]
    return found


def differ(first: list[list[Tensor]], second: list[list[Tensor]]) -> bool:
    pairs = (pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=False))
    return any(
        a.shape != b.shape or not torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs
    )


def _operands(live: Tensor) -> list[Tensor]:
    """As built, and then with rows of every size from 2^-50 to 2^50, and some of zeros."""
    if live.element_size() == 1:
        return [live.clone()]
    rows = torch.arange(len(live), device=live.device)[:, None]
    gains = torch.exp2(rows * 37 % 101 - 50) * (rows % 11 != 2)
    return [live.clone(), (live * gains).to(live.dtype)]


def _decoded(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output.double()
    elif isinstance(output, Cast):
        data, scales = output.data, output.scales
        codes = E2M1.decode(data, 2 * data.shape[1]) if data.dtype == torch.uint8 else data.double()
        wide = decode_e8m0(scales) if scales.dtype == torch.uint8 else scales.double()
        yield codes.unflatten(1, (wide.shape[1], -1)) * wide[:, :, None]
        yield torch.zeros(()) if output.padding is None else output.padding.double()
    else:
        yield from (tensor for part in output for tensor in _decoded(part))
