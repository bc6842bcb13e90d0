"""An engine for a CPU worker: BF16 experts in tiles, a file of tiles, and planted faults.

Triton really compiles a kernel for each tile, for a pretended GPU, and torch then does its sums.
The clock is made up: each call moves it by its tile's cost.
"""

import functools
import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from narrowbench.harness.adapters import Needs, Prepared
from narrowbench.harness.adapters.common.expert_tiles import ExpertTiles
from narrowbench.harness.fake_gpu.device import _pretend_to_triton
from narrowbench.harness.operations.expert_reference import ACTIVATIONS
from narrowbench.harness.records.tiles import Schedule, Tile, TileChoice, spans_of

DEFAULT, BEST = Tile(16, 128, 128, 1, 4, 3), Tile(32, 256, 128, 1, 4, 2)
# By its shape, each faulty tile. The wrong ones are the fastest of all.
DROPS_A_BLOCK, DROPS_FROM_FULL_EXPERTS = (16, 256, 128, 3), (16, 256, 128, 2)
CRASHES, HANGS, RAISES = (32, 128, 128, 3), (32, 128, 128, 2), (16, 128, 128, 2)
CAPACITY = 64
state = {"forced": None, "seconds": 0.0}

_pretend_to_triton((9, 0))
time.perf_counter = lambda: state["seconds"]


@triton.jit
def kernel(
    out,
    BLOCK_SIZE_M: tl.constexpr,  # noqa: N803
    BLOCK_SIZE_N: tl.constexpr,  # noqa: N803
    BLOCK_SIZE_K: tl.constexpr,  # noqa: N803
    GROUP_SIZE_M: tl.constexpr,  # noqa: N803
):
    tl.static_assert(BLOCK_SIZE_M < 64, "too tall")
    tl.store(out, BLOCK_SIZE_N + BLOCK_SIZE_K + GROUP_SIZE_M)


def shape_of(tile):
    return tile.m, tile.n, tile.k, tile.stages


def cost_s(tile, tokens):
    """At one token, no right tile beats the default."""
    if shape_of(tile) in (DROPS_A_BLOCK, DROPS_FROM_FULL_EXPERTS):
        return 1e-5
    if tokens == 1:
        return 1e-4
    return {DEFAULT: 4e-4, BEST: 2e-4}.get(tile, 3e-4)


def product(rows, weight, tile):
    depth = weight.shape[1] - tile.k * (shape_of(tile) == DROPS_A_BLOCK)
    out = rows.new_zeros(len(rows), len(weight), dtype=torch.float32)
    for n in range(0, len(weight), tile.n):
        for k in range(0, depth, tile.k):
            block = weight[n : n + tile.n, k : k + tile.k].float()
            out[:, n : n + tile.n] += rows[:, k : k + tile.k].float() @ block.T
    return out


def file_name(experts):
    return f"tiles/E={len(experts)},N={experts.width}.json"


@functools.cache
def table(name):
    path = Path(os.environ.get(Toy.variable, "/absent"), name)
    keys = json.loads(path.read_text()) if path.exists() else {"1": DEFAULT.entry}
    return {int(key): entry for key, entry in keys.items()}


def look_up(name, tokens):
    return table(name)[min(table(name), key=lambda key: abs(key - tokens))]


def prepare(inputs):
    x, routing, experts, flag = inputs.x, inputs.routing, inputs.experts, torch.zeros(1)

    def run():
        state["name"] = file_name(experts)
        entry = state["forced"] or look_up(state["name"], len(x))
        tile, out = Tile.of(entry), torch.zeros_like(x, dtype=torch.float32)
        kernel.run(flag, grid=(1,), warmup=True, **entry)
        if "run" in vars(kernel):  # Launches are being held back.
            return out
        if shape_of(tile) == CRASHES:
            os.kill(os.getpid(), signal.SIGSEGV)
        if shape_of(tile) == HANGS:
            time.sleep(600)
        if shape_of(tile) == RAISES:
            raise MemoryError("out of shared memory")
        for expert in range(len(experts)):
            room = CAPACITY if shape_of(tile) == DROPS_FROM_FULL_EXPERTS else None
            rows, places = (routing.ids == expert).nonzero()[:room].T
            gate_up = product(x[rows], experts.w13.data[expert], tile)
            hidden = ACTIVATIONS[experts.activation](*gate_up.chunk(2, dim=1))
            terms = product(hidden, experts.w2.data[expert], tile)
            out.index_add_(0, rows, terms * routing.weights[rows, places, None])
        state["seconds"] += cost_s(tile, len(x))
        return out.bfloat16()

    return Prepared(run, library="toy 1.0")


class Toy(ExpertTiles):
    variable = "TOY_TILES"

    def kernel(self):
        return kernel

    @contextmanager
    def override(self, entry):
        """As in the real engines, an exception would leave it in force."""
        state["forced"] = entry
        yield
        state["forced"] = None

    def schedule(self, run):
        run()
        name = state["name"]
        spans = spans_of(lambda tokens: TileChoice(look_up(name, tokens)))
        return Schedule(variable=self.variable, up_path=name, down_path="unused", spans=spans)

    def forget_files(self):
        table.cache_clear()


adapter, ENGINE = Needs()(prepare), SimpleNamespace(tiles=Toy())
