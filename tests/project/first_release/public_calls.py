"""A user's program, written against docs/commands.md at fb595ac. Never adapt it to a change.

Usage, in an empty folder: python public_calls.py reading|measuring COMMAND...
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import narrowbench

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
KERNEL = RESULTS / "user/my_kernel.py"
PYTHON = ["--python", sys.executable]


def call(*arguments, statuses=(0,)):
    result = subprocess.run([*sys.argv[2:], *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode in statuses, (arguments, result.returncode, result.stderr)
    return result.stdout


def reading():
    assert narrowbench.__version__ in call("--version")
    frame = narrowbench.load_frame(RESULTS)
    ok = frame.query("op == 'fp8-quant' and status == 'ok'")
    times = ok.pivot(index="case", columns="impl", values="time_us")
    assert list(times.columns) == ["mine/eager", "torch/compiled"]
    assert [len(rounds) for rounds in ok["samples_us"]] == [2, 2]

    formats = [f"--format={name}" for name in ("md", "html", "csv", "json", "best")]
    call("report", RESULTS, *formats, "--out", "report", "--baseline", "torch/emulated")
    assert {"report.md", "report.html"} <= {file.name for file in Path("report").iterdir()}
    with Path("report/report.csv").open() as file:
        assert [row["impl"] for row in csv.DictReader(file)] == list(frame["impl"])
    exported = json.loads(Path("report/report.json").read_text())
    assert exported.keys() >= {"rows", "warnings", "runs", "processes"}
    best = json.loads(Path("report/report.best.json").read_text())
    assert (best[0]["m"], best[0]["n"], best[0]["k"]) == (16, 256, 256)
    assert best[0]["best"]["impl"] == "torch/emulated"

    # Two noisy rounds on a CPU may be too few to judge.
    options = ["--threshold", 5, "--format", "json"]
    compared = json.loads(call("compare", RESULTS, f"{RESULTS}@torch", *options, statuses=(0, 3)))
    assert compared.keys() >= {"exit_status", "conclusion", "threshold", "warnings", "changes"}
    assert {cell["ratio"] for cell in compared["cells"] if cell["new_status"] == "ok"} == {1}

    assert "vllm-0.26.0" in call("list", "--matrix", HERE / "matrix.toml")
    call("run", "no-such-environment", statuses=(2,))


def measuring():
    import torch

    x = torch.linspace(-4, 4, 32 * 128).reshape(32, 128)
    for format, options in [
        ("fp8-block", {"block": (1, 128), "scales": "pow2"}),
        ("mxfp8", {"scaling": "floor", "dim": 1, "block_size": 32}),
        ("mxfp4", {"scaling": "rceil"}),
        ("nvfp4", {"global_scale": None, "rounding": "stochastic", "seed": 1}),
    ]:
        decoded = narrowbench.quantize(x, format, **options).dequantize()
        assert 0 < (decoded - x).norm() / x.norm() < 0.3, format

    # The kernels need a GPU, so these calls get only as far as saying that.
    x, one = x.bfloat16(), torch.ones(())
    codes = torch.zeros(128, 32, dtype=torch.uint8)
    scales = torch.zeros(128, 4, dtype=torch.float8_e4m3fn)
    for cast in (
        lambda: narrowbench.cast_fp8(x),
        lambda: narrowbench.cast_mx(x, "mxfp8", scaling="rceil", dims=(0, 1)),
        lambda: narrowbench.cast_nvfp4(x, global_scale=one),
        lambda: narrowbench.cast_nvfp4_rht(x, seed=1),
        lambda: narrowbench.gemm_nvfp4(codes, scales, codes, scales, 1.0, dtype=torch.float16),
    ):
        said = ""
        try:
            cast()
        except ValueError as error:
            said = str(error)
        assert "GPU" in said, said

    Path("shapes.csv").write_text("m,n,k\n16,256,256\n")
    run = ["run", "torch", "--suite", "fp8-gemm", "--suite", "fp8-quant", "--shape", "16x256"]
    run += ["--shapes", "shapes.csv", "--set", "inputs=gaussian", "--impl", "*/e*", "--rounds", 1]
    run += ["--kernel", KERNEL, "--matrix", HERE / "matrix.toml", "--runner", "existing", *PYTHON]
    run += ["--device", "cpu", "--timeout", 300, "--jobs", 1, "--out", "new", "-v"]
    call(*run)
    call(*run, "--resume")
    old, new = (
        narrowbench.load_frame(folder).query("impl in ['torch/emulated', 'mine/eager']")
        for folder in (RESULTS, "new")
    )
    assert list(new["status"]) == ["ok", "ok"]
    assert list(new["input_digest"]) == list(old["input_digest"])

    # Times on a CPU do not repeat, so any verdict on them will do.
    options = ["--trust", "--rounds", 1, "--threshold", 5, "--format", "json", "--out", "again"]
    repeated = json.loads(call("reproduce", RESULTS, *PYTHON, *options, statuses=(0, 1, 3)))
    assert [cell["new_status"] for cell in repeated["cells"]].count("ok") >= 3
    assert all(cell["old_status"] == cell["new_status"] for cell in repeated["cells"])

    cell = ["--suite", "fp8-gemm", "--impl", "torch/emulated", "--shape", "16x256x256"]
    call("profile", "torch", *cell, "--tool", "chrome", "--device", "cpu", *PYTHON)
    assert json.loads(Path("profile.json").read_text())["traceEvents"]


{"reading": reading, "measuring": measuring}[sys.argv[1]]()
