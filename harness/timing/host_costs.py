"""What a call costs that its time on the device leaves out."""

import torch

from narrowbench.harness.timing import Call, Timing
from narrowbench.harness.timing.events import event_pair
from narrowbench.harness.timing.spans import busy_us

BLOCKS = "blocks the host until the GPU has caught up"
SLOW_HOST = "its host time is over 10 times its device time"
GAPS = "the gaps between its kernels are over 10 times its device time"
_DWARFS = 10
# Any call from Python takes up to about this, which dwarfs every small kernel.
_USUAL_US = 250
# The GPU spins for this many times the call's host time, in successive tries.
_LEADS = (2, 8, 32)
_CYCLES_PER_US = 2000


def host_costs(run: Call, timing: Timing) -> list[str]:
    """Give the notes for a row that was timed on a GPU."""
    device_us, host_us = sorted(timing.samples_us)[len(timing.samples_us) // 2], timing.host_us or 0
    kernels = timing.kernels
    gaps_us = max(item.end_us for item in kernels) - busy_us(kernels) if kernels else 0
    limit = max(_DWARFS * device_us, _USUAL_US)
    found = {BLOCKS: _blocks(run, host_us), SLOW_HOST: host_us > limit, GAPS: gaps_us > limit}
    return [note for note, holds in found.items() if holds]


def _blocks(run: Call, host_us: float) -> bool:
    """Tell whether a call waits for the GPU.

    One that does not returns while earlier work is still running.
    """
    for lead in _LEADS:
        spun, _ = event_pair()
        torch.cuda._sleep(int(lead * max(host_us, _USUAL_US) * _CYCLES_PER_US))
        spun.record()
        run()
        was_waiting = spun.query()
        torch.cuda.synchronize()
        if not was_waiting:
            return False
    return True
