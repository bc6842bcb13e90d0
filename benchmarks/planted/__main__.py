"""python -m benchmarks.planted OUT cuda|cpu [SUBJECT...]

Each fault runs in a process of its own, since one may break its CUDA context or never end.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pkgutil
import secrets
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import publish
from benchmarks.planted import subjects
from benchmarks.planted.mutations import Mutant, mutants
from benchmarks.planted.outputs import differ, outputs
from narrowbench.harness.adapters.user import kernels
from narrowbench.harness.measuring.bench import open_bench
from narrowbench.harness.measuring.measure import Measurer
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.results import METHODS, Measurement
from narrowbench.harness.timing.host import time_on_host

_CAST: Case = {"m": 128, "k": 512, "dtype": "bf16", "inputs": "gaussian"}
_GEMM: Case = {**_CAST, "n": 256}
# The one timed cell of each subject. It has whole tiles, as the suites' shapes have.
_CELLS: dict[str, tuple[str, Case]] = {
    "fp8_gemm": ("fp8-gemm", {**_GEMM, "scales": "float32"}),
    "fp8_linear": ("fp8-linear", _GEMM),
    "fp8_quant": ("fp8-quant", _CAST),
    "mx_cast": ("mx-cast", {**_CAST, "block_size": 32, "mode": "dim0_dim1_mxfp8_rceil"}),
    "nvfp4_quant": ("nvfp4-quant", _CAST),
    "w4a16_gemm": ("nvfp4-w4a16-gemm", _GEMM),
}
_LIMIT_S = 90
_MOST_EACH = 60
_CONTEXT = multiprocessing.get_context("forkserver")


def main(out: Path, device: Device, names: list[str]) -> None:
    every = [module.name for module in pkgutil.iter_modules(subjects.__path__)]
    names = names or [name for name in every if device == "cuda" or name.endswith("_torch")]
    seed = secrets.randbits(32)
    _CONTEXT.set_forkserver_preload([f"{__package__}.outputs", Measurer.__module__, "triton"])
    work = [(name, mutant) for name in names for mutant in _planted(name)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        rows = list(pool.map(lambda item: _apart(item[0], item[1], device, seed), work))
    if broken := [row for row in rows if row["kind"] == "none" and row["status"] != "ok"]:
        sys.exit(f"a subject does not work as it is: {broken}")
    gpu = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    faults = [row for row in rows if row["kind"] != "none"]
    publish(out, "planted", {"gpu": gpu, "seed": seed, **_figures(faults)})


def _planted(name: str) -> list[Mutant]:
    """The working kernel, and its faults. Only the many faults of an index are thinned out."""
    source = Path(subjects.__path__[0], f"{name}.py").read_text(encoding="utf-8")
    every = mutants(source)
    indices = [mutant for mutant in every if mutant.kind == "index"]
    rest = [mutant for mutant in every if mutant.kind != "index"]
    step = -(-len(indices) // max(20, _MOST_EACH - len(rest)))
    return [Mutant("none", "", source), *rest, *indices[::step]]


def _apart(name: str, mutant: Mutant, device: Device, seed: int) -> dict[str, Any]:
    row = {"subject": name, "kind": mutant.kind, "change": mutant.change, "status": "error"}
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    # The child cannot import this module by the name `__main__`.
    target = importlib.import_module(f"{__package__}.__main__").examine
    process = _CONTEXT.Process(target=target, args=(name, mutant.source, device, seed, sender))
    process.start()
    sender.close()
    with contextlib.suppress(EOFError):
        while True:
            row |= receiver.recv()
    process.join()
    return row


def examine(name: str, source: str, device: Device, seed: int, sender: Connection) -> None:
    signal.alarm(_LIMIT_S)
    torch.set_num_threads(1)
    op, case = _CELLS[name.rpartition("_")[0]]
    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as sink:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(sink.fileno(), stream.fileno())
        Path(folder, "mutant.py").write_text(source, encoding="utf-8")
        sys.path.append(folder)
        mutant, working = (
            kernels.load(f"{x}:kernel") for x in ("mutant", f"{subjects.__name__}.{name}")
        )
        # Many processes share the GPU, so a time would mean nothing, and a rest would not end.
        bench = replace(open_bench(device), timer=time_on_host, gpu=None)
        cell = Cell(env="planted", suite=op, op=op, case=case, impl="planted/kernel")
        pending = Measurement.pending(cell, METHODS[device], "planted")
        row = Measurer(bench, lambda row: None, seed=seed).measure(pending, mutant)
        sender.send({"status": row.status, "probe": row.probe, "reason": row.reason})
        if bench.is_usable():
            run = functools.partial(outputs, op, case, device=bench.device)
            sender.send({"changes": differ(run(working), run(mutant))})


def _figures(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A fault that makes the timed call raise gives no output, and is left out of the share."""
    running = [row for row in rows if row["status"] in ("ok", "wrong")]
    changing = [row for row in running if row.get("changes", True)]
    caught = [row for row in changing if row["status"] == "wrong"]
    unchanging = [row for row in running if row not in changing]

    def named(found: list[dict[str, Any]]) -> list[str]:
        return [f"{row['subject']}, {row['kind']}, {row['change']}" for row in found]

    return {
        "planted": len(rows),
        "raise": len(rows) - len(running),
        "change_an_output": len(changing),
        "caught": len(caught),
        "share": round(len(caught) / len(changing), 4),
        "change_an_output_by_kind": Counter(row["kind"] for row in changing),
        "caught_by": Counter(row["probe"] or "the timed shape" for row in caught),
        "missed": named([row for row in changing if row["status"] == "ok"]),
        "change_none": len(unchanging),
        "change_none_but_fail_a_probe": named([r for r in unchanging if r["status"] == "wrong"]),
    }


if __name__ == "__main__":
    main(Path(sys.argv[1]), "cuda" if sys.argv[2] == "cuda" else "cpu", sys.argv[3:])
