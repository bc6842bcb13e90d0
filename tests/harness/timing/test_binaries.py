"""On real binaries, from the assembler that Triton brings."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from narrowbench.harness.records.results import Activity
from narrowbench.harness.timing.binaries import with_spills

PTXAS = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
MANGLED, NAME = "_ZN9deep_gemm4gemmILj0EEEvPf", "void deep_gemm::gemm<0u>(float*)"


def assemble(file, name, values):
    """A kernel that holds this many values at once. Gives its registers and its stack."""
    loads = "".join(f"ld.volatile.global.f32 %f{i}, [%p+{4 * i}];" for i in range(values))
    stores = "".join(f"st.volatile.global.f32 [%p], %f{i};" for i in range(values))
    file.parent.mkdir(parents=True)
    file.with_suffix(".ptx").write_text(
        f".version 8.0\n.target sm_90a\n.address_size 64\n.entry {name}(.param .u64 p) {{"
        f".reg .u64 %p; .reg .f32 %f<{values}>; ld.param.u64 %p, [p]; {loads} {stores} ret; }}"
    )
    command = [
        PTXAS,
        "-v",
        "-arch=sm_90a",
        "-maxrregcount=32",
        file.with_suffix(".ptx"),
        "-o",
        file,
    ]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [int(re.search(rf"(\d+) {unit}", said)[1]) for unit in ("registers", "bytes stack")]


def test_spills_are_read_from_the_one_cached_binary_that_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("DG_JIT_CACHE_DIR", str(tmp_path / "deep"))

    def spills(name, registers):
        (kernel,) = with_spills([Activity(name=name, start_us=0, end_us=1, registers=registers)])
        return kernel.local_bytes

    few, none = assemble(tmp_path / "triton/a/cast.cubin", "cast", 4)
    many, stack = assemble(tmp_path / "triton/b/cast.cubin", "cast", 64)
    assert none == 0 < stack
    assert [spills("cast", count) for count in (few, many, 200, None)] == [0, stack, None, None]
    assemble(tmp_path / "triton/c/cast.cubin", "cast", 80)
    assert spills("cast", many) is None

    assemble(tmp_path / "deep/cache/kernel.a/kernel.cubin", MANGLED, 64)
    (tmp_path / "deep/cache/kernel.a/cut.cubin").write_bytes(b"\x7fELF")
    assert spills(NAME, many) == spills(NAME[:24], many) == stack
    assert spills(NAME.replace("0u", "1u"), many) is None
