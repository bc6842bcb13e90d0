"""Catch a kernel whose answers are right, but whose timed call does not do the work."""

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.poison import whole_storage
from narrowbench.harness.checking.trials import Subject, holding
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.operations.problem import InputChange, Writes
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.timing.host import WARM_UP_CALLS
from narrowbench.harness.timing.work import Work, observe

# Each of this many tries must show the difference.
_TRIES = 3
# Equal work on other values takes the same time, to well within this.
_LONGER, _LONGER_US = 1.3, 2.0
# A copy of the weights with their scales in float32 takes at most 1.5 times their size, and the
# next wider type takes twice.
_WIDENED = 1.6


def lookalikes(subject: Subject, generator: Generator) -> Iterator[InputChange]:
    """Give values that a cache would take for the timed ones, by their sum or by a sample."""
    problem = subject.problem
    yield problem.change(
        problem.live_operand.view(torch.uint8).roll(1, 0).view(problem.live_operand.dtype)
    )
    values, row = problem.live_operand.clone(), len(problem.live_operand) * 5 // 8
    values[row] = problem.draw(generator)[row]
    yield problem.change(values)


def require_same_work(subject: Subject, generator: Generator) -> None:
    """Raise if the kernel does less work for values that it has seen.

    A cache with a sound key is never wrong, so this is how it shows.
    """
    for _ in range(_TRIES):
        known, new = _work_on_known_and_new(subject, generator)
        if new.launches > known.launches:
            sign = {"known": f"{known.launches} operations", "new": str(new.launches)}
        elif new.busy_us > _LONGER * known.busy_us + _LONGER_US:
            sign = {"known": f"{known.busy_us:.1f} µs", "new": f"{new.busy_us:.1f}"}
        else:
            return
    raise WrongResultError(Reason.of("cached", **sign))


def _work_on_known_and_new(subject: Subject, generator: Generator) -> list[Work]:
    problem = subject.problem

    def drawn() -> Writes:
        return [(problem.live_operand, problem.draw(generator)), *problem.reorder(generator)]

    def write(writes: Writes) -> None:
        for operand, values in writes:
            operand.data.copy_(values)

    own = [(operand, operand.clone()) for operand, _ in drawn()]

    def repeat() -> None:
        write(own)
        for _ in range(WARM_UP_CALLS):
            subject.call()
        # The same write as for new values, so that both calls find the same in L2.
        drawn()
        write(own)

    def renew() -> None:
        write(drawn())

    with holding(own):
        return observe(subject.device, [(repeat, subject.call), (renew, subject.call)])


def live_storages() -> dict[int, Tensor]:
    """Give a tensor for each block of memory that Python can reach, by its address."""
    tensors = (item for item in gc.get_objects() if type(item) in (Tensor, torch.nn.Parameter))
    return {x.untyped_storage().data_ptr(): x for x in tensors if _has_storage(x)}


def _has_storage(x: Tensor) -> bool:
    return x.layout == torch.strided and torch._C._has_storage(x) and not x.is_meta


def widened_weights(subject: Subject, kept: list[Tensor]) -> str | None:
    """Say why the time is not to be ranked, if the call leans on more than a repacked weight.

    `kept` are the tensors that the kernel has made and still holds. One that the call can do
    without, once it is cleared, is only a workspace.
    """
    limit = _WIDENED * subject.problem.weight_bytes
    blocks = [block for block in map(whole_storage, kept) if block.any()]
    if not limit or sum(map(len, blocks)) < limit:
        return None
    # Many small ones are cleared together, to bound the calls.
    blocks.sort(key=len, reverse=True)
    groups = [[block] for block in blocks[:8]] + [blocks[8:]]
    needed = sum(sum(map(len, group)) for group in groups if group and _needs(subject, group))
    if needed < limit:
        return None
    ratio = needed / subject.problem.weight_bytes
    return f"widens the weights ahead: the call reads {ratio:.1f} times their size, made before it"


def _needs(subject: Subject, blocks: list[Tensor]) -> bool:
    saved = [block.clone() for block in blocks]
    try:
        for block in blocks:
            block.zero_()
        with contextlib.suppress(Exception):
            subject.judge(subject.run())
            return False
        return True
    finally:
        for block, values in zip(blocks, saved, strict=True):
            block.copy_(values)
