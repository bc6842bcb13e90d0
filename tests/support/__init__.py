"""Helpers for tests that drive the real command in a child process.

Workers import this too, and they have only the harness, so it imports nothing of narrowbench.
"""

import gzip
import json
import lzma
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.forked import Forked, can_fork, run_forked

ROOT = Path(__file__).resolve().parents[2]
ON_CPU = ["--device", "cpu", "--python", sys.executable]
STUB = ROOT / "tests/support/stub-python"
ON_STUB = ["--device", "cpu", "--python", str(STUB)]
# For what both the host and the real worker must get right.
on_both_workers = pytest.mark.parametrize(
    "worker",
    [pytest.param(ON_STUB, id="stub"), pytest.param(ON_CPU, id="real", marks=pytest.mark.slow)],
)


def narrowbench(*arguments, root=ROOT, **options):
    if can_fork(**options):
        return run_forked(root / "narrowbench", arguments, **options)
    command = [sys.executable, root / "narrowbench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def start_narrowbench(*arguments, root=ROOT, **options):
    if can_fork(**options):
        return Forked(root / "narrowbench", arguments, **options)
    command = [sys.executable, root / "narrowbench", *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, **quiet | options)


def copy_checkout(folder):
    ignored = shutil.ignore_patterns("published")
    for part in ("docker", "harness", "matrix", "reports"):
        shutil.copytree(ROOT / part, folder / part, ignore=ignored)
    shutil.copytree(ROOT / "narrowbench", folder / "narrowbench", symlinks=True, ignore=ignored)
    shutil.copy(ROOT / "noxfile.py", folder)
    return folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def checkout_with_kernels(folder, *names):
    """Copy the product, with test kernels as the torch environment's implementations."""
    copy_checkout(folder)
    shutil.copy(ROOT / "tests/support/kernels.py", folder / "harness/adapters/torch/faulty.py")

    impls = [f"test/{index}-{name}" for index, name in enumerate(names)]
    entries = [
        f'"{impl}" = {{ adapter = "faulty:{name}" }}'
        for impl, name in zip(impls, names, strict=True)
    ]
    header, matrix = "[kernels.fp8-gemm]", folder / "matrix/vendors/torch.toml"
    text = matrix.read_text()
    text = re.sub(r'\["torch/cublas", .*\]', json.dumps(impls), text)
    matrix.write_text(text.replace(header, "\n".join([header, *entries])))
    return folder


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def strict_json(text):
    def refuse(name):
        raise ValueError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


PACKERS = {".gz": gzip, ".xz": lzma}


def text_of(file):
    data = file.read_bytes()
    return (PACKERS[file.suffix].decompress(data) if file.suffix in PACKERS else data).decode()


def records(folder, kind, **fields):
    files = sorted(file for suffix in ("", *PACKERS) for file in folder.glob(f"*.jsonl{suffix}"))
    lines = [line for file in files for line in text_of(file).splitlines()]
    wanted = {"kind": kind, **fields}.items()
    return [record for record in map(strict_json, lines) if wanted <= record.items()]


def contenders(folder):
    return records(folder, "measurement", role="contender")


def rounds_by_m(folder):
    found = {}
    for row in contenders(folder):
        found.setdefault(row["case"]["m"], []).append(row["round"])
    return {m: sorted(rounds) for m, rounds in found.items()}


def stored_lines(folder):
    """The complete lines of the cells that were tried. This is safe while a run writes."""
    files = (file for file in folder.glob("*.jsonl") if file.name != "run.jsonl")
    lines = (line for file in files for line in file.read_text().split("\n")[:-1])
    return [line for line in lines if '"kind":"measurement"' in line and '"process":"' in line]


def cells_of(folder):
    """What two runs of one plan must agree in."""
    names = "env", "op", "case", "impl", "round", "status", "input_digest", "kernel_error"
    return sorted(str([row[name] for name in names]) for row in records(folder, "measurement"))


def processes_with(text):
    found = []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if text.encode() in cmdline.read_bytes():
                found.append(cmdline.parent.name)
        except OSError:
            continue
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def pack_files(folder, pattern="*.jsonl", suffix=".gz"):
    for file in list(folder.glob(pattern)):
        file.with_name(file.name + suffix).write_bytes(PACKERS[suffix].compress(file.read_bytes()))
        file.unlink()
