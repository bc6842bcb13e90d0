"""Check how a user's kernel treats the activations' scales, which change in every step.

It may copy them into its own layout ahead of the call, as the cast before it would write them.
It may not start on the product there, nor keep what one call has read for the next.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from narrowbench.harness.adapters import Adapter, Prepared
from narrowbench.harness.base.poison import poison_outputs
from narrowbench.harness.checking.trials import Subject
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.records.reasons import Reason


class _Origins(TorchDispatchMode):
    """Follows which tensors are derived from the scales, and which from the other operands."""

    def __init__(self, scales: Tensor, others: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The tensors are kept, so that no address is used twice.
        self._of_scales = {_address(scales): scales}
        self._of_others = {_address(tensor): tensor for tensor in others}
        self._operands = {*self._of_scales, *self._of_others}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name.startswith("new_") or name.endswith("_like"):  # These read no value.
            return made
        read = _by_address((args, kwargs))
        sources = [own for own in (self._of_scales, self._of_others) if own.keys() & read.keys()]
        for source in sources:
            source.update(_by_address(made))
        return made

    def combined(self) -> list[Tensor]:
        addresses = (self._of_scales.keys() & self._of_others.keys()) - self._operands
        return [self._of_scales[address] for address in addresses]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _by_address(values: Any) -> dict[int, Tensor]:
    tensors = (x for x in tree_leaves(values) if type(x) is Tensor and x.numel())
    return {_address(tensor): tensor for tensor in tensors}


def require_layout_only(adapter: Adapter, like: Subject) -> None:
    """Raise if the call needs what its preparation made of the scales and another operand."""
    problem = like.problem
    if problem.scales is None:
        return
    others = [operand for operand in problem.operands if operand is not problem.scales]
    origins = _Origins(problem.scales, others)

    def prepare(inputs: Any) -> Prepared:
        with origins:
            return adapter.prepare(inputs)

    subject = Subject.prepare(replace(adapter, prepare=prepare), problem, like.guard)
    # A call to warm up combines them too, but no later call reads its result.
    poison_outputs(origins.combined())
    try:
        subject.judge(subject.run())
    except WrongResultError:
        raise WrongResultError(Reason("works-ahead")) from None


def require_no_stale_scales(adapter: Adapter, like: Subject) -> None:
    """Raise if the first call reads the scales, and the second goes by what that one read."""
    problem = like.problem
    if problem.rescale is None:
        return
    subject = Subject.prepare(adapter, problem, like.guard)
    try:
        subject.try_change(problem.rescale())
    except WrongResultError:
        return  # It goes by its own copy, with which it has passed.
    subject.judge(subject.run())
