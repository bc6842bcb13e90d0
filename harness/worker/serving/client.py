"""One client for every engine. It streams completions, and counts their tokens as they come."""

import asyncio
import contextlib
import math
import random
import re
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp

_COUNT = re.compile(rb'"completion_tokens": ?(\d+)\D')
_POLL_S = 0.001


class RefusedError(Exception):
    """The server will not take such a request."""


@dataclass
class Request:
    """A request's times so far, on `time.perf_counter`."""

    sent: float
    first: float = 0
    last: float = 0
    tokens: int = 0
    first_tokens: int = 0  # That came together, as the first.


class Client:
    def __init__(self, url: str, key: str, vocabulary: int) -> None:
        self._session = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {key}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        # No two prompts are alike, so the server's prefix cache never helps.
        self._vocabulary, self._random, self._model = range(vocabulary), random.Random(0), ""
        self._tasks: list[asyncio.Task[None]] = []
        self.most_tokens = math.inf  # Of a prompt and its output.
        self.requests: list[Request] = []
        self.tokens, self.last_arrival = 0, 0.0

    async def close(self) -> None:
        await self._session.close()

    async def is_ready(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with self._session.get("/health", raise_for_status=True):
                pass
            async with self._session.get("/v1/models", raise_for_status=True) as reply:
                model = (await reply.json())["data"][0]
            self._model, self.most_tokens = model["id"], model.get("max_model_len") or math.inf
            return True
        return False

    async def complete(self, prompt_tokens: int, output_tokens: int) -> Request:
        body = {
            "model": self._model,
            "prompt": self._random.choices(self._vocabulary, k=prompt_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        self.requests.append(request := Request(time.perf_counter()))
        async with self._session.post("/v1/completions", json=body) as reply:
            if not reply.ok:
                kind = RefusedError if reply.status == 400 else RuntimeError
                raise kind(f"the server answered {reply.status}: {await reply.text()}")
            text = b""
            async for chunk in reply.content.iter_any():
                text = text[-200:] + chunk  # A count may lie across two chunks.
                self._count(request, max(map(int, _COUNT.findall(text)), default=0))
        if request.tokens != output_tokens:
            said = text.decode(errors="replace")
            raise RuntimeError(
                f"the server gave {request.tokens} of {output_tokens} tokens: {said}"
            )
        return request

    def _count(self, request: Request, tokens: int) -> None:
        if tokens > request.tokens:
            self.tokens += tokens - request.tokens
            self.last_arrival = request.last = time.perf_counter()
            if not request.tokens:
                request.first, request.first_tokens = request.last, tokens
            request.tokens = tokens

    @contextlib.asynccontextmanager
    async def running(self, users: Iterable[Coroutine[Any, Any, Any]]) -> AsyncIterator[None]:
        """Keep these going for a while, and then wait until the server has dropped their work."""
        self.requests, self._tasks = [], [asyncio.create_task(user) for user in users]
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._tasks = []
        await self.complete(1, 8)

    async def pause(self) -> None:
        """Let tokens come for a moment. Raise if a user has failed, or has run out of work."""
        await asyncio.sleep(_POLL_S)
        for task in filter(asyncio.Task.done, self._tasks):
            task.result()
            raise RuntimeError("a request ended before the measurement did")

    async def until_all_have_begun(self) -> None:
        count = len(self._tasks)
        while sum(bool(request.tokens) for request in self.requests[:count]) < count:
            await self.pause()
