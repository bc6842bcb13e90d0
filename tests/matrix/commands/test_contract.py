"""The contract check and the evidence that it leaves. torchao is the real vendor here."""

import json
import re
import sys
from dataclasses import replace

import pytest

from narrowbench.harness.records.job import adapter_key
from narrowbench.matrix.catalog.environments.evidence import Evidence, read_evidence, write_evidence
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.execution.contract_check import contract_cells
from tests.support import checkout_with_kernels, copy_checkout, edit, narrowbench

MATRIX = load_matrix()


def only_on_blackwell(root):
    """Each pretended GPU costs a process."""
    edit(
        root / "matrix/commands/contract/__init__.py",
        '"8.0", "8.6", "8.9", "9.0", "10.0", "12.0"',
        '"10.0",',
    )
    return root


def verdicts(result):
    lines = [re.split(r"\s{2,}", line.strip()) for line in result.stdout.splitlines()]
    return {(line[0], line[1]): (line[2], line[4]) for line in lines if len(line) == 5}


@pytest.mark.slow
def test_each_kind_of_broken_adapter_fails_and_says_why(tmp_path):
    expected = {
        "correct": ("ok", "values, on the CPU"),
        "misspelt_operator": ("error", "no attribute '_scaled_mm_v9'"),
        "misspelt_module": ("error", "No module named 'torch._C_stabel'"),
        "operator_with_wrong_arguments": ("error", "Expected a value of type 'Tensor'"),
        "operator_with_no_kernel": ("error", "has no CUDA kernel in this build"),
        "drops_a_k_block": ("error", "kernel error"),
    }
    root = only_on_blackwell(checkout_with_kernels(tmp_path, *expected))
    before = (root / "docker/torch-2.16.0/evidence.json").read_text()
    result = narrowbench("contract", "torch", "--python", sys.executable, root=root)

    assert result.returncode == 1
    for index, (name, (status, text)) in enumerate(expected.items()):
        found = verdicts(result)[f"test/{index}-{name}", "fp8-gemm"]
        assert (found[0], text in found[1]) == (status, True), found
    assert (root / "docker/torch-2.16.0/evidence.json").read_text() == before


@pytest.mark.slow
def test_torchao_from_its_lock_passes_except_where_the_adapter_was_spoiled(tmp_path):
    root = only_on_blackwell(copy_checkout(tmp_path))
    adapter = root / "harness/adapters/torchao/casts.py"
    edit(adapter, "(raw[1], raw[3]", "(raw[1].t(), raw[3]")
    edit(adapter, "triton_rht_amax(x, ", "triton_rht_amax(x, signs=")
    result = narrowbench("contract", "torchao", root=root)

    found = verdicts(result)
    assert result.returncode == 1
    assert found["torchao/compiled", "mx-cast"] == ("ok", "values, on the CPU")
    assert "to_mxfp8_dim1_kernel (Triton, compiled)" in found["torchao/triton", "mx-cast"][1]
    assert found["torchao", "layouts"] == ("ok", "swizzle; Hadamard matrix")
    assert "the data is (256, 384)" in found["torchao/cuda", "mx-cast"][1]
    assert "sign_vector" in found["torchao/triton", "nvfp4-rht"][1]
    assert "MSLK" in found["torchao/triton", "nvfp4-quant"][1]
    kept = json.loads((root / "docker/torchao-0.18.0/evidence.json").read_text())
    assert list(kept["absent"]) == ["nvfp4-quant torchao/triton"]
    assert kept["contract_checked"] == {
        "mx-cast torchao/compiled": ["10.0"],
        "mx-cast torchao/triton": ["10.0"],
        "nvfp4-quant torchao/compiled": ["10.0"],
    }


@pytest.mark.parametrize("env", MATRIX.environments(), ids=lambda env: env.name)
def test_every_adapter_of_every_lock_has_passed_its_contract_check_or_is_absent(env):
    known = read_evidence(env)
    cells = (cell for cell in contract_cells(MATRIX, env) if cell.impl in env.implementations)
    adapters = {adapter_key(cell.op, cell.impl) for cell in cells}
    assert known.contract_checked
    assert adapters - known.contract_checked.keys() - known.absent.keys() == set()


def test_evidence_is_for_one_lock_and_one_kind_of_gpu(tmp_path):
    (env,) = MATRIX.select(["torch"])
    env = replace(env, folder=copy_checkout(tmp_path) / "docker" / env.name)
    checked = {"op a": ["9.0", "10.0"], "op b": ["10.0"]}
    write_evidence(env, Evidence(read_lock(env).digest, checked, {"op a": ["9.0"]}))

    known = read_evidence(env)
    assert [known.level("op", name, "9.0") for name in "abc"] == ["hardware", "contract", "none"]
    assert known.level("op", "a", "10.0") == "contract"
    assert [known.describe("op", name) for name in "abc"] == [
        "run on compute capability 9.0; Blackwell: not yet run on hardware",
        "contract checked; not yet run on hardware",
        "unchecked; not yet run on hardware",
    ]
    edit(env.folder / "requirements.txt", "torch==2.16.0", "torch==2.11.1")
    assert read_evidence(env).level("op", "a", "9.0") == "none"


def test_only_a_contract_check_can_spare_a_kernel_the_blackwell_label():
    known = Evidence("", {"op hopper": ["9.0"]}, {"op hopper": ["9.0"], "op unchecked": ["9.0"]})
    assert known.describe("op", "hopper") == "run on compute capability 9.0"
    assert known.describe("op", "unchecked").endswith("; Blackwell: not yet run on hardware")
