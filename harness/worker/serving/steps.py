"""Time single steps of a server from outside, and trace them on the device."""

import statistics
from collections import Counter
from dataclasses import dataclass

from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing.spans import busy_us
from narrowbench.harness.worker.serving.client import Client
from narrowbench.harness.worker.serving.process import ServerProcess

_WARM_UPS, _SAMPLES = 2, 5
_STEPS_IN_A_SAMPLE, _TRACED_STEPS = 12, 24
# Of each sequence, beside one for each prompt that is read after its own.
DECODED_TOKENS = 512
# A sequence has gained about this many tokens by the middle of the timed and traced steps.
_GROWTH = _STEPS_IN_A_SAMPLE * _SAMPLES


@dataclass(frozen=True)
class Step:
    wall_us: list[float]
    kernels: list[Activity]  # Each one's launches of a step, joined and laid end to end.
    span_us: float  # From the step's first kernel to the end of its last.


async def prefill(client: Client, server: ServerProcess, tokens: int) -> Step:
    """Time one prompt on an idle server, up to its first token."""
    requests = [await client.complete(tokens, 1) for _ in range(_WARM_UPS + _SAMPLES)]
    walls = [round((x.first - x.sent) * 1e6, 1) for x in requests[_WARM_UPS:]]
    await server.ask("start trace")
    await client.complete(tokens, 1)
    return _step(walls, await _trace(server), 1)


async def decode(client: Client, server: ServerProcess, sequences: int, context: int) -> Step:
    async def step_us(steps: int) -> float:
        start, tokens = client.last_arrival, client.tokens
        while client.tokens < tokens + steps * sequences:
            await client.pause()
        return round((client.last_arrival - start) * 1e6 * sequences / (client.tokens - tokens), 1)

    prompt = max(1, context - _GROWTH)
    requests = (client.complete(prompt, DECODED_TOKENS + sequences) for _ in range(sequences))
    async with client.running(requests):
        await client.until_all_have_begun()
        walls = [await step_us(_STEPS_IN_A_SAMPLE) for _ in range(1 + _SAMPLES)][1:]
        await server.ask("start trace")
        before = client.tokens
        await step_us(_TRACED_STEPS)
        seen = (client.tokens - before) / sequences
        trace = await _trace(server)
    # The trace began and ended a little apart from our count. Some kernels run once in a step.
    launches = Counter(item.name for item in trace).values()
    return _step(walls, trace, min(launches, key=lambda count: abs(count - seen), default=1))


async def _trace(server: ServerProcess) -> list[Activity]:
    return [Activity(**fields) for fields in await server.ask("stop trace")]


def _step(walls: list[float], trace: list[Activity], steps: int) -> Step:
    wall_us = statistics.median(walls)
    if not trace:
        return Step(walls, [], wall_us)
    times: dict[str, float] = {}
    for item in trace:
        times[item.name] = times.get(item.name, 0) + item.end_us - item.start_us
    # Kernels overlap a little, and the device is busy only once.
    scale, kernels, end = busy_us(trace) / sum(times.values()) / steps, [], 0.0
    for name, time_us in times.items():
        start, end = end, round(end + time_us * scale, 3)
        kernels.append(Activity(name=name, start_us=start, end_us=end))
    span = (max(x.end_us for x in trace) - min(x.start_us for x in trace)) / steps
    return Step(walls, kernels, round(min(span, wall_us), 1))  # Tracing slows the host.
