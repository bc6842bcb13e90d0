"""Count the time that a server's process spends on compiling kernels.

It is read with no signal, which could interrupt a library as it waits for its compiler.
"""

import os
from pathlib import Path
from typing import Any

_TRITON_US = "triton-us"  # A file in the server's working folder, with a line for each kernel.
_CHILDREN_TICKS = slice(13, 15)  # Of /proc/PID/stat, after the name.


def record_triton(folder: Path) -> None:
    """Record the time of each kernel that Triton compiles here, or reads from its cache."""
    from triton import knobs

    earlier, file = knobs.compilation.listener, (folder / _TRITON_US).open("a", buffering=1)

    def listen(**event: Any) -> None:
        print(event["times"].total, file=file)
        if earlier:
            earlier(**event)

    knobs.compilation.listener = listen


def compile_s(folder: Path, pid: int) -> float:
    """Give Triton's time so far, and that of the process's ended children, such as nvcc."""
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children_s = sum(map(int, stat[_CHILDREN_TICKS])) / os.sysconf("SC_CLK_TCK")
    return children_s + sum(map(int, (folder / _TRITON_US).read_text().split())) / 1e6
