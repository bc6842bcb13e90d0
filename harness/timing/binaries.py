"""How much a kernel spills. A trace does not say, but the binary in a JIT cache does."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.results import Activity

_DEEPGEMM_CACHES = ("DG_JIT_CACHE_DIR", "TRTLLM_DG_CACHE_DIR")
# The attributes in a cubin's `.nv.info` section.
_STACK, _REGISTERS = 0x12, 0x2F
_SIZED = 4  # The form of an attribute whose value follows it.


def with_spills(kernels: list[Activity]) -> list[Activity]:
    """Add to each kernel how many bytes it spills.

    Where cached binaries that fit a kernel disagree, it is not known which of them ran.
    """
    found = {}
    for name, registers in {(item.name, item.registers) for item in kernels if item.registers}:
        sizes = {
            stack
            for file in _candidates(name)
            for own, count, stack in _functions(file)
            # The trace's name is cut if it is long.
            if count == registers and own.startswith(name)
        }
        found[name, registers] = sizes.pop() if len(sizes) == 1 else None
    return [
        replace(item, local_bytes=found.get((item.name, item.registers or 0))) for item in kernels
    ]


def _candidates(name: str) -> Iterator[Path]:
    if name.isidentifier() and (cache := os.environ.get("TRITON_CACHE_DIR")):
        yield from _binaries_in(Path(cache), name)
    elif "deep_gemm::" in name:
        for cache in filter(None, map(os.environ.get, _DEEPGEMM_CACHES)):
            yield from _binaries_in(Path(cache, "cache"), "*")


def _binaries_in(folder: Path, stem: str) -> list[Path]:
    """Find a kernel's binaries in a JIT cache, searching again only if the cache has changed.

    Each binary has a folder of its own. Searching thousands takes as long as a cell.
    """
    return _search(folder, stem, folder.stat().st_mtime_ns) if folder.is_dir() else []


@functools.lru_cache(maxsize=64)
def _search(folder: Path, stem: str, changed_ns: int) -> list[Path]:
    return list(folder.glob(f"*/{stem}.cubin"))


@functools.cache
def _functions(file: Path) -> list[tuple[str, int | None, int | None]]:
    """Read the name, registers and stack of each function in a binary.

    A file that cannot be read gives none, and so costs no cell its time.
    """
    try:
        sections = _sections(file.read_bytes())
        values = dict(_attributes(sections[".nv.info"]))
        names = [start for (start,) in struct.iter_unpack("<I20x", sections[".symtab"])]
        return [
            (
                _demangled(_text(sections[".strtab"], names[symbol])),
                count,
                values.get((_STACK, symbol)),
            )
            for (kind, symbol), count in values.items()
            if kind == _REGISTERS
        ]
    except (OSError, ValueError, LookupError, struct.error):
        return []


def _sections(elf: bytes) -> dict[str, bytes]:
    start, size, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, start + size * index) for index in range(count)]
    return {_text(elf, headers[names][1] + name): elf[at : at + n] for name, at, n in headers}


def _attributes(info: bytes) -> Iterator[tuple[tuple[int, int], int]]:
    """Read the stack and register attributes, by their kind and their function's symbol."""
    at = 0
    while at < len(info):
        form, kind, size = struct.unpack_from("<BBH", info, at)
        if kind in (_STACK, _REGISTERS):
            symbol, value = struct.unpack_from("<II", info, at + 4)
            yield (kind, symbol), value
        at += 4 + size * (form == _SIZED)


def _text(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


def _demangled(name: str) -> str:
    """Demangle a C++ name, as the profiler does."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    plain = demangle(name.encode(), None, None, None) if name.startswith("_Z") else None
    return plain.decode() if plain else name
