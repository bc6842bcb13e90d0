"""Catch a write past the end of an output. It spoils someone else's memory, not the answer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowbench.harness.checking.trials import Subject
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.records.reasons import Reason

_MARGIN_BYTES, _MARK = 1 << 16, 0xA5
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)


class _WithMargins(TorchFunctionMode):
    """Each tensor that Python code allocates gets marked bytes behind it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.margins: list[tuple[torch.Size, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        if func in _ALLOCATORS and type(made) is Tensor and made.device == self._device:
            storage = made.untyped_storage()
            size = storage.nbytes()
            storage.resize_(size + _MARGIN_BYTES)
            margin = made.new_empty(0, dtype=torch.uint8).set_(storage)[size:]
            self.margins.append((made.shape, margin.fill_(_MARK)))
        return made


def require_writes_in_bounds(subject: Subject) -> None:
    mode, run = _WithMargins(subject.device), subject.kernel.run

    def with_margins() -> Any:
        with mode:
            return run()

    watched = replace(subject, kernel=replace(subject.kernel, run=with_margins))
    raw = watched.run()
    for shape, margin in mode.margins:
        if len(places := (margin != _MARK).nonzero()):
            found = {"count": len(places), "first": int(places[0])}
            raise WrongResultError(Reason.of("out-of-bounds", tensor=str(tuple(shape)), **found))
    # Last, since this spoils the outputs, margins and all.
    watched.judge(raw)
