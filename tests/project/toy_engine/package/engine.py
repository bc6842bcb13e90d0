"""A server that gives each request a token every 10 ms, or every 5 with `--experts once`.

A tile file may give another time. With TOY_TROUBLE=compiles, it stalls evenly in its first 10 s.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from aiohttp import web

from narrowbench.harness.adapters import engine
from narrowbench.harness.records.servers import Limits

LONGEST_PROMPT, PROMPT_S = 2000, 0.02
COMPILER = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"]
watchers = []


def log(step):
    if file := os.environ.get("TOY_LOG"):
        with Path(file).open("a") as stream:
            print(step, os.getppid(), os.getpid(), file=stream)


def hold_the_model(loaded, gpu):
    log("load")
    if os.environ.get("TOY_TROUBLE") == "too large":
        raise MemoryError("the weights do not fit")
    limits = Limits(captured_tokens=64, step_tokens=2048, cache_tokens=10**6)
    for on_draw, on_load in watchers:
        on_draw(torch.nn.Linear(1, 1))
        on_load(lambda: limits)
    loaded.set()
    for _ in range(10 * (os.environ.get("TOY_TROUBLE") == "compiles")):
        time.sleep(0.5)
        with gpu:
            subprocess.run(COMPILER, check=True)
    while True:
        time.sleep(1)


def application(options, gpu):
    step_s = 0.005 if options.experts == "once" else 0.01
    if folder := os.environ.get("TOY_TILES"):
        step_s = json.loads(Path(folder, "configs/E=4.json").read_text())["step_s"]

    async def models(request):
        return web.json_response({"data": [{"id": "toy"}]})

    async def complete(request):
        body = await request.json()
        if request.headers["Authorization"] != f"Bearer {options.key}":
            raise web.HTTPUnauthorized
        if len(body["prompt"]) > LONGEST_PROMPT:
            raise web.HTTPBadRequest(text="the prompt is too long")
        await (reply := web.StreamResponse()).prepare(request)
        first = time.monotonic() + PROMPT_S
        for count in range(body["max_tokens"]):
            await asyncio.sleep(first + count * step_s - time.monotonic())
            with gpu:  # Every request waits for a compiler.
                pass
            usage = json.dumps({"usage": {"completion_tokens": count + 1}})
            await reply.write(f"data: {usage}\n\n".encode())
        return reply

    app = web.Application()
    app.add_routes([web.get(path, models) for path in ("/health", "/v1/models")])
    app.add_routes([web.post("/v1/completions", complete)])
    return app


class Toy(engine.Engine):
    tiles = SimpleNamespace(variable="TOY_TILES")

    def parse(self, arguments):
        parser = argparse.ArgumentParser()
        for name in ("command", "model", "--port", "--key", "--experts", "--graphs"):
            parser.add_argument(name)
        return parser.parse_args(arguments)

    configure = parse

    def reads_variable(self, name):
        return False

    def is_quantised(self, configured):
        return False

    def build_model(self, configured):
        return torch.nn.Linear(1, 1)

    def dummy_server(self, model, port, key):
        return ["serve", str(model), "--port", str(port), "--key", key]

    def main(self):
        options, context = self.parse(sys.argv[1:]), multiprocessing.get_context("spawn")
        loaded, gpu = context.Event(), context.Lock()
        holder = context.Process(target=hold_the_model, args=[loaded, gpu])
        holder.start()
        while not loaded.wait(0.1):
            if not holder.is_alive():
                raise RuntimeError("see above")
        place = {"host": engine.LOOPBACK, "port": int(options.port)}
        web.run_app(application(options, gpu), **place, handler_cancellation=True)

    def watch_loading(self, on_draw, on_load):
        log("import")
        watchers.append((on_draw, on_load))


ENGINE = Toy()
