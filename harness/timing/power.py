"""The two power states, which are reached by resting and by loading. No setting is changed."""

import math
import time

import torch

from narrowbench.harness.timing import Call
from narrowbench.harness.timing.events import between_us, event_pair
from narrowbench.harness.timing.graph import capture
from narrowbench.harness.timing.host import Pace
from narrowbench.harness.timing.nvml import Monitor

# From rest, an H100 keeps its clock through about this much of its heaviest work.
BURST_S = 0.03
LONGEST_REST_S = 1.0
_POLL_S = 0.005
_SPIN_CYCLES = 600_000
_READING_ERROR = 0.03

_HEAT_S = 1.0
_METER_S = 1.0
_BETWEEN_SAMPLES_S = 0.005


def spin_mhz() -> int:
    """Time a fixed number of cycles. NVML's clock is a tenth of a second old, which is too late."""
    return sorted(_one_reading() for _ in range(3))[1]


def _one_reading() -> int:
    start, end = event_pair()
    for lead in (_SPIN_CYCLES // 2, _SPIN_CYCLES, 8 * _SPIN_CYCLES):
        # The first spin must last until the host has queued the rest, or the wait is timed too.
        torch.cuda._sleep(lead)
        start.record()
        torch.cuda._sleep(_SPIN_CYCLES)
        end.record()
        if not start.query():
            break
    return round(_SPIN_CYCLES / between_us(start, end))


class Rest:
    """Waits until the clock is back where it last rested."""

    def __init__(self) -> None:
        self.mhz = self._rested_mhz = spin_mhz()

    def __call__(self, worked_s: float) -> float:
        """Give the seconds that it took. `worked_s` is the length of the burst that just ended."""
        start = time.perf_counter()
        # The power cap lags behind the work, so a full clock just after a burst proves nothing.
        time.sleep(min(worked_s, BURST_S))
        while True:
            self.mhz = spin_mhz()
            # What a long rest did not cure is not waited for again, until it has passed.
            gave_up = time.perf_counter() - start > LONGEST_REST_S
            if gave_up or self.mhz > (1 + _READING_ERROR) * self._rested_mhz:
                self._rested_mhz = self.mhz
            if self.mhz >= (1 - _READING_ERROR) * self._rested_mhz:
                break
            time.sleep(_POLL_S)
        return time.perf_counter() - start


class Load:
    """Keeps the GPU busy with the call itself, from a graph so that the host cannot fall behind."""

    def __init__(self, run: Call, pace: Pace) -> None:
        self._replay = capture(run, pace)
        self._replay.run()
        self._replay_s = self._timed(1)

    def between_samples(self) -> None:
        self._enqueue(_BETWEEN_SAMPLES_S)

    def heat(self, monitor: Monitor) -> float | None:
        """Reach the steady state, and give the joules of one call in it."""
        self._timed(math.ceil(_HEAT_S / self._replay_s))
        replays, (start, end) = math.ceil(_METER_S / self._replay_s), event_pair()
        readings: list[tuple[float, float | None]] = []

        def read() -> None:
            joules = monitor.joules()
            if not readings or joules != readings[-1][1]:
                readings.append((time.perf_counter(), joules))

        start.record()
        for replay in range(replays):
            self._replay.run()
            if replay % math.ceil(_BETWEEN_SAMPLES_S * 4 / self._replay_s) == 0:
                read()
        end.record()
        while not end.query():
            read()
        call_s = between_us(start, end) / 1e6 / (replays * self._replay.calls)
        watts = watts_between_steps(readings)
        return None if watts is None else watts * call_s

    def _enqueue(self, seconds: float) -> None:
        for _ in range(math.ceil(seconds / self._replay_s)):
            self._replay.run()

    def _timed(self, replays: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(replays):
            self._replay.run()
        torch.cuda.synchronize()
        return time.perf_counter() - start


def watts_between_steps(readings: list[tuple[float, float | None]]) -> float | None:
    """Give the mean power between steps of the energy counter.

    The first reading is of unknown age. Each later one was taken just as the counter rose.
    """
    steps = [(seconds, joules) for seconds, joules in readings[1:] if joules is not None]
    if len(steps) < 2:
        return None
    return (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0])
