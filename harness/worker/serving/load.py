"""Load a server with users who each send a new request as soon as the last is answered."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from narrowbench.harness.records.servers import Latency
from narrowbench.harness.worker.serving.client import Client

# Lengths vary by this much either way, or the users would keep in step.
SPREAD = 0.2
_KEPT_TOKENS = 8  # For rounding, and for those at the context's end that SGLang does not use.
# A window takes at least this long. It goes on for a prompt from each user, but not past the most.
LEAST_WINDOW_S, MOST_WINDOW_S = 3.0, 15.0
_FEWEST_PROMPTS, _MOST_WINDOWS = 4, 12
# Of a window's time: over its neighbour's, and over the shortest so far.
_STEADY, _STALLED = 1.05, 1.25
_UNSTEADY = f"its rate was still changing after {_MOST_WINDOWS} windows"
# Their multiples spread evenly over 0 to 1, so that even a few requests have the mean lengths.
_STRIDES = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


@dataclass(frozen=True)
class Served:
    token_us: list[float]  # The wall time for each generated token, in each window that counts.
    latency: Latency
    notes: list[str]


async def serve(client: Client, users: int, prompt_tokens: int, output_tokens: int) -> Served:
    """Measure in windows, until the rate is steady. An engine stalls to compile in some."""
    lengths = varied_lengths(prompt_tokens, output_tokens, client.most_tokens)

    async def user(place: int) -> None:
        # Each starts part of the way through its output, as if the server had long been busy.
        prompt, output = next(lengths)
        done = min(output * place // users, output - 1)
        await client.complete(prompt + done, output - done)
        while True:
            await client.complete(*next(lengths))

    async with client.running(map(user, range(users))):
        await client.until_all_have_begun()
        starts, times = list[float](), list[float]()
        while not (kept := counted_windows(times)):
            starts.append(time.perf_counter())
            times.append(await _window(client, max(users, _FEWEST_PROMPTS)))
        latency = _latency(client, starts[-len(kept)])
    return Served(kept, latency, [_UNSTEADY] * (len(kept) > 2))


def counted_windows(times: list[float]) -> list[float]:
    """Give the last two if they are steady, and at the limit the later half. Else give none.

    Two slow ones may both be stalls, so they need a third. An early window can be the fastest by
    far, since prompts that queued during a stall share their steps.
    """
    for needed, slowest in ((2, _STALLED * min(times, default=0)), (3, math.inf)):
        last = times[-needed:]
        if len(last) == needed and max(last) <= min(_STEADY * min(last), slowest):
            return last[-2:]
    return times[_MOST_WINDOWS // 2 :] if len(times) >= _MOST_WINDOWS else []


def varied_lengths(
    prompt_tokens: int, output_tokens: int, most: float
) -> Iterator[tuple[int, int]]:
    """Give each request's lengths. They vary less if a long one would exceed `most` tokens."""
    spread = max(0, min(SPREAD, (most - _KEPT_TOKENS) / (prompt_tokens + output_tokens) - 1))
    for number in count():
        prompt, output = (1 + spread * (2 * ((0.5 + number * x) % 1) - 1) for x in _STRIDES)
        yield max(1, round(prompt * prompt_tokens)), max(2, round(output * output_tokens))


async def _window(client: Client, prompts: int) -> float:
    """Give the µs for each token.

    It ends as a request is sent, so that few users' window holds whole requests.
    """
    start, tokens, sent = time.perf_counter(), client.tokens, len(client.requests)
    while True:
        before = len(client.requests)
        await client.pause()
        seconds, after = time.perf_counter() - start, len(client.requests)
        is_full = seconds >= LEAST_WINDOW_S and after > before and after - sent >= prompts
        if (is_full or seconds >= MOST_WINDOW_S) and client.tokens > tokens:
            return round(seconds * 1e6 / (client.tokens - tokens), 3)


def _latency(client: Client, since: float) -> Latency:
    """Give the medians of the requests since a moment, or of all if they were too long for that."""
    begun = [x for x in client.requests if x.tokens]
    going = [x for x in begun if x.tokens > x.first_tokens] or begun
    firsts = [x for x in begun if x.sent >= since] or begun
    longest = max(x.tokens for x in going)
    # A request that has only just begun has met few of the others' prompts.
    rests = [x for x in going if x.first >= since and 2 * x.tokens >= longest] or going
    each = ((x.last - x.first) / max(1, x.tokens - x.first_tokens) for x in rests)
    return Latency(
        first_token_ms=round(1e3 * statistics.median(x.first - x.sent for x in firsts), 3),
        token_ms=round(1e3 * statistics.median(each), 3),
    )
