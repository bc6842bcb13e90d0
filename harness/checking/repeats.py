"""Catch a kernel that is wrong only sometimes or in a replay, or whose outputs are late."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.poison import poison_outputs, tensors_in
from narrowbench.harness.checking.trials import Subject, failing
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.timing.graph import capture

# A fault in one call of ten escapes these with a probability of 0.9^66, which is under 0.001.
CALLS = 66
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def judge_every_call(subject: Subject) -> None:
    """Call the kernel many times, and judge every output.

    Bits that have passed need no second verdict. Any others get one, since they may be right.
    """
    passed: list[Tensor] = []
    for number in range(1, CALLS + 1):
        raw = subject.call()
        # With no wait for other streams or threads, as the caller's next kernel would read them.
        outputs = [x.view(_INTEGERS[x.element_size()]) for x in tensors_in(raw)]
        if _are_equal(outputs, passed):
            poison_outputs(raw)
            continue
        at_return = [x.clone() for x in outputs]
        subject.synchronize()
        with failing(call=number):
            subject.problem.judge(subject.kernel.decode(raw))
            if not _are_equal(outputs, at_return) or _are_equal(outputs, passed):
                raise WrongResultError(Reason("late-output"))
        passed = at_return
        poison_outputs(raw)


def judge_replays(subject: Subject, generator: Generator) -> None:
    """Capture a step in a CUDA graph as its server does, and replay it for other steps."""
    kernel = subject.kernel
    assert kernel.captured is not None
    if kernel.plan:
        kernel.plan()  # What a plan leaves to its first call must be in the graph.
    graph = capture(kernel.captured)

    def replay() -> object:
        graph.run()
        return graph.result

    replayed = replace(subject, kernel=replace(kernel, run=replay))
    replayed.try_change(subject.problem.fresh(generator))
    replayed.judge(replayed.run())


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
