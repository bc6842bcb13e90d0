"""Reading a library's targets. The real nvcc is tried in a vendor's image."""

import struct

import pytest
import torch

from narrowbench.harness.adapters.common.device_code import require_code, targets_of
from narrowbench.harness.records.cells import UnsupportedError

MAGIC = bytes.fromhex("50ed55ba01001000")
# The targets of real wheels.
SGL_KERNEL = "sm_80 sm_89 sm_90 sm_90a sm_100a sm_120a"
VLLM = "sm_80 compute_80 sm_90 compute_90 sm_90a sm_100 sm_100f sm_120 sm_120f"
VLLM_ON_ARM = f"{VLLM} sm_110 sm_110f"
TORCHAO = "sm_100 compute_120"


def fat_binary(target):
    kind, number = target.split("_")
    flags = {"a": 0x100011, "f": 0x200011}.get(number[-1], 0x11)
    payload = b"code" * 6
    entry = bytearray(64)
    struct.pack_into("<HHIQ", entry, 0, 2 if kind == "sm" else 1, 0x101, len(entry), len(payload))
    struct.pack_into("<I", entry, 28, int(number.rstrip("af")))
    struct.pack_into("<Q", entry, 40, flags)
    return MAGIC + struct.pack("<Q", len(entry + payload)) + entry + payload


def library(folder, targets):
    file = folder / "ops.so"
    file.write_bytes(b"\x7fELF" + b"\0".join(map(fat_binary, targets.split())))
    return file


def is_admitted(monkeypatch, file, gpu, **kind):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
    try:
        require_code("it", [file], **kind)
    except UnsupportedError:
        return False
    return True


@pytest.mark.parametrize(
    ("targets", "kind", "expected"),
    [
        (SGL_KERNEL, {"specific": True}, [(9, 0), (10, 0), (12, 0)]),
        (VLLM, {"specific": True}, [(9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]),
        (VLLM, {}, [(8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]),
        (VLLM_ON_ARM, {"specific": True}, [(9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]),
        (TORCHAO, {"ptx": True}, [(10, 0), (10, 3), (12, 0), (12, 1)]),
        ("sm_100 sm_100a", {"specific": True}, [(10, 0)]),
        ("compute_90a compute_100f", {"ptx": True}, [(9, 0), (10, 0), (10, 3)]),
    ],
)
def test_which_gpus_a_wheel_has_code_for(tmp_path, monkeypatch, targets, kind, expected):
    file = library(tmp_path, targets)
    gpus = [(8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
    assert [gpu for gpu in gpus if is_admitted(monkeypatch, file, gpu, **kind)] == expected


def test_a_refusal_names_the_targets(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 3))
    with pytest.raises(UnsupportedError) as refusal:
        require_code("sgl_kernel 0.3.21", [library(tmp_path, SGL_KERNEL)], specific=True)
    assert str(refusal.value) == (
        "this build of sgl_kernel 0.3.21 has no code for compute capability 10.3; "
        "this kernel's targets are sm_90a, sm_100a, sm_120a"
    )


def test_a_file_with_no_targets_refuses_nothing(tmp_path, monkeypatch):
    assert is_admitted(monkeypatch, library(tmp_path, ""), (11, 0), specific=True)


def test_bytes_that_only_begin_like_a_fat_binary_are_passed_over(tmp_path):
    too_long, no_entries = MAGIC + b"\xff" * 8, MAGIC + struct.pack("<Q", 64) + bytes(64)
    file = tmp_path / "ops.so"
    file.write_bytes(too_long + no_entries + fat_binary("sm_103a") + MAGIC)
    assert [str(target) for target in targets_of(file)] == ["sm_103a"]
