"""Which GPUs a compiled library has code for, read from the file itself.

One release has other targets on each CPU architecture and in each build from source, so no table
could say. Triton's cuobjdump cannot either: an older one reports sm_100a as sm_100.
"""

import functools
import mmap
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from narrowbench.harness.adapters import Capability, dotted
from narrowbench.harness.records.cells import UnsupportedError

# nvcc wraps each source file's code in a "fat binary": a header, and an entry for each target.
_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_SIZE = struct.Struct("<Q")
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


@dataclass(frozen=True, order=True)
class CodeTarget:
    capability: Capability
    suffix: str = ""  # "a" is for this GPU alone, and "f" for its family.
    is_ptx: bool = False

    def runs_on(self, gpu: Capability) -> bool:
        if self.suffix == "a":
            return gpu == self.capability
        is_portable = self.is_ptx and not self.suffix
        return gpu >= self.capability and (is_portable or gpu[0] == self.capability[0])

    def __str__(self) -> str:
        kind = "compute" if self.is_ptx else "sm"
        return f"{kind}_{self.capability[0]}{self.capability[1]}{self.suffix}"


def require_code(
    library: str, files: Iterable[Path], *, specific: bool = False, ptx: bool = False
) -> None:
    """Refuse a GPU that these files have no code for. Files that name no target refuse nothing.

    A library's kernels differ in their targets. `specific` is for one that uses the instructions
    of a GPU or its family, as CUTLASS and FP4 do: elsewhere its body is empty. `ptx` is for one
    that is also shipped as PTX, which the driver compiles for later GPUs.
    """
    gpu = torch.cuda.get_device_capability()
    found = {target for file in files for target in targets_of(file)}
    usable = sorted(t for t in found if (t.suffix or not specific) and (ptx or not t.is_ptx))
    if found and not any(target.runs_on(gpu) for target in usable):
        raise UnsupportedError(
            f"this build of {library} has no code for compute capability {dotted(gpu)}; "
            f"this kernel's targets are {', '.join(map(str, usable)) or 'none'}"
        )


@functools.cache
def targets_of(file: Path) -> frozenset[CodeTarget]:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
        return frozenset(_targets(data))


def _targets(data: mmap.mmap) -> Iterator[CodeTarget]:
    end = 0
    while (start := data.find(_START, end, len(data) - _SIZE.size)) >= 0:
        entry = end = start + len(_START) + _SIZE.size
        (size,) = _SIZE.unpack_from(data, start + len(_START))
        # Host code may hold the same eight bytes by chance, or to look for them.
        limit, found = entry + size, []
        while entry + _ENTRY.size <= limit <= len(data):
            kind, header, payload, number, flags = _ENTRY.unpack_from(data, entry)
            if header < _ENTRY.size:
                break
            if kind in (_PTX, _MACHINE_CODE):
                suffix = "".join(text for bit, text in _SUFFIXES.items() if flags & bit)
                found.append(CodeTarget(divmod(number, 10), suffix, kind == _PTX))
            entry += header + payload
        if entry == limit:
            yield from found
            end = limit
