"""Load a server with users who each send a new request as soon as the last is answered."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from narrowbench.harness.records.servers import Latency
from narrowbench.harness.worker.serving.client import Client
from narrowbench.harness.worker.serving.process import ServerProcess

# Lengths vary by this much either way, or the users would keep in step.
SPREAD = 0.2
_KEPT_TOKENS = 8  # For rounding, and for those at the context's end that SGLang does not use.
# A window takes at least this long. It goes on for a prompt from each user, but not past the most.
LEAST_WINDOW_S, MOST_WINDOW_S = 3.0, 15.0
_FEWEST_PROMPTS, _MOST_WINDOWS = 4, 12
# Of a window's time: over its neighbour's, and over the shortest so far.
_STEADY, _STALLED = 1.05, 1.25
_MOST_COMPILING = 0.02  # Of a window that counts.
_UNSTEADY = f"its rate was still changing after {_MOST_WINDOWS} windows"
# Their multiples spread evenly over 0 to 1, so that even a few requests have the mean lengths.
_STRIDES = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


@dataclass(frozen=True)
class Served:
    token_us: list[float]  # The wall time for each generated token, in each window that counts.
    latency: Latency
    notes: list[str]


async def serve(
    client: Client, server: ServerProcess, users: int, prompt_tokens: int, output_tokens: int
) -> Served:
    """Measure in windows, until the rate is steady. Those in which it compiles are left out.

    A new server may compile for minutes, and so evenly that its windows agree at a false rate.
    """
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
        starts, times, left_out = list[float](), list[float](), list[tuple[float, float]]()
        while not (kept := counted_windows(times)):
            start, before_s = time.perf_counter(), server.compile_s()
            token_us = await _window(client, max(users, _FEWEST_PROMPTS))
            end, compile_s = time.perf_counter(), server.compile_s() - before_s
            if compile_s > _MOST_COMPILING * (end - start):
                print(f"a window is left out, for {compile_s:.2f} s of compiling")
                left_out.append((start, end))
            else:
                starts.append(start)
                times.append(token_us)
        latency = _latency(client, [(0, starts[-len(kept)]), *left_out])
    return Served(kept, latency, [_UNSTEADY] * (len(kept) > 2))


def counted_windows(times: list[float]) -> list[float]:
    """Give the last two if they are steady, and at the limit the later half. Else give none.

    Two slow ones need a third, since they may be stalls that `compile_s` does not see.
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

    It ends as a request is sent, so that few users' window holds whole requests. At its limit it
    ends with a token, and so never within a stall.
    """
    start, tokens, sent = time.perf_counter(), client.tokens, len(client.requests)
    while True:
        before, earlier_tokens = len(client.requests), client.tokens
        await client.pause()
        seconds, after = time.perf_counter() - start, len(client.requests)
        is_full = seconds >= LEAST_WINDOW_S and after > before and after - sent >= prompts
        is_over = seconds >= MOST_WINDOW_S and client.tokens > earlier_tokens
        if (is_full or is_over) and client.tokens > tokens:
            return round(seconds * 1e6 / (client.tokens - tokens), 3)


def _latency(client: Client, left_out: list[tuple[float, float]]) -> Latency:
    """Give the median waits outside these spans, or of all if they were too long for that."""

    def counts(since: float, until: float) -> bool:
        return not any(since < end and start < until for start, end in left_out)

    begun = [x for x in client.requests if x.tokens]
    going = [x for x in begun if x.tokens > x.first_tokens] or begun
    firsts = [x for x in begun if counts(x.sent, x.first)] or begun
    longest = max(x.tokens for x in going)
    # A request that has only just begun has met few of the others' prompts.
    rests = [x for x in going if counts(x.first, x.last) and 2 * x.tokens >= longest] or going
    each = ((x.last - x.first) / max(1, x.tokens - x.first_tokens) for x in rests)
    return Latency(
        first_token_ms=round(1e3 * statistics.median(x.first - x.sent for x in firsts), 3),
        token_ms=round(1e3 * statistics.median(each), 3),
    )
