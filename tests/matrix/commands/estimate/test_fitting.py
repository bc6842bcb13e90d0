"""The fits behind the estimates, and their error on real servers."""

import json
import lzma
import shutil
from dataclasses import asdict, replace

import pytest

from narrowbench.harness.records.results import Gpu, Process
from narrowbench.matrix.commands.estimate.calibrations import find_calibration, published
from narrowbench.matrix.commands.estimate.fitting import calibrations_of
from narrowbench.reports.analysis.estimate import fitting
from narrowbench.reports.analysis.estimate.calibration import Ceilings, KernelFit, Miss
from narrowbench.reports.analysis.estimate.kernel_fits import TimedCell, fit_kernel
from narrowbench.reports.analysis.estimate.work import work_of
from narrowbench.reports.results.files import run_folders
from narrowbench.reports.results.load import load_results
from tests.support import ROOT, narrowbench
from tests.support.stored import row, write

PUBLISHED = ROOT / "reports/published"
TRUTH = KernelFit(fixed_us=5, memory_share=0.8, math_share=0.6, idle_rows=30, overlap=3)
SHAPES = [{"m": m, "n": n, "k": 4096} for m in (1, 16, 64, 256, 1024, 4096) for n in (1024, 16384)]


def true_us(case):
    return TRUTH.time_us(work_of("bf16 dense", case), 1000, 100)


def test_a_fit_finds_the_costs_behind_its_cells_although_one_is_far_off():
    ceilings = Ceilings(gb_s=1000, bf16_tflops=100, fp8_tflops=200)
    cells = [TimedCell(case, true_us(case), 20, None, ceilings) for case in SHAPES]
    cells[5] = replace(cells[5], time_us=2 * cells[5].time_us)
    fit = fit_kernel("bf16 dense", cells)
    for case in ({"m": 3, "n": 8192, "k": 8192}, {"m": 8192, "n": 5120, "k": 2048}):
        estimated = fit.time_us(work_of("bf16 dense", case), 1000, 100)
        assert estimated == pytest.approx(true_us(case), rel=0.04)
    assert fit.sizes == {"n": (1024, 16384), "k": (4096, 4096)}


def folder_of(tmp_path, capability):
    """Write a run on a GPU of 1000 GB/s and 100 TFLOPS, which has timed only cuBLAS."""
    gpu = Gpu(name="New GPU", capability=capability, card="1", memory_bytes=40 << 30)
    process = Process(
        run="run",
        process="p",
        env="vllm-0.36.0",
        runner="venv",
        image_id=None,
        lock_digest="1",
        gpu=gpu,
        python="3.12",
        cuda=None,
        nvcc=None,
        packages={},
        lock_differences=[],
    )

    def timed(op, impl, case, time_us, **fields):
        return row(impl, time_us, op=op, case=case, env=process.env, process="p", **fields)

    large = {"m": 8192, "n": 8192, "k": 8192}
    rows = [
        timed("copy", "torch/copy", {"m": 1, "k": 1}, 1000, role="ceiling", bytes_moved=10**9),
        timed("bf16-gemm", "torch/bf16", large, 10_000, role="ceiling", flops=10**12),
        *(timed("bf16-gemm", "torch/bf16", x, true_us(x), role="yardstick") for x in SHAPES),
    ]
    return write(tmp_path / "mine", rows, [process], gpu=gpu.name)


def test_a_folder_gives_its_gpus_memory_and_rates_and_borrows_from_its_own_kind(tmp_path):
    folder = folder_of(tmp_path, "9.0")
    gpu = find_calibration(str(folder))
    assert (gpu.memory_bytes, gpu.ceilings.gb_s, gpu.ceilings.bf16_tflops) == (40 << 30, 1000, 100)
    kernels = gpu.engines["vllm-0.36.0"].kernels
    assert kernels["bf16 dense"].memory_share == pytest.approx(0.8, rel=0.05)
    assert kernels["bf16 dense"].borrowed_from is None
    assert kernels["bf16 decode attention"].borrowed_from == "NVIDIA H100 80GB HBM3"
    result = narrowbench("estimate", "Qwen3-8B", "--on=mine", "--format=json", cwd=tmp_path)
    # A decode reads 15.1 GB of weights at 800 GB/s, and then has its fixed costs.
    assert 18_900 < json.loads(result.stdout)[0]["decode_us"] < 24_000
    assert "Measured only on the NVIDIA H100 80GB HBM3, and scaled" in result.stderr
    assert "has been measured on the New GPU, so the error here may be larger" in result.stderr


def test_another_kind_of_gpu_borrows_no_kernel(tmp_path):
    result = narrowbench("estimate", "Qwen3-8B", "--on", folder_of(tmp_path, "8.0"))
    assert result.returncode == 2
    assert "has no times on the New GPU for these layers: bf16 decode attention" in result.stderr


def test_a_folder_from_a_cpu_or_from_two_gpus_is_refused(tmp_path):
    cpu = narrowbench("estimate", "Qwen3-8B", "--on", ROOT / "tests/project/first_release/results")
    assert (cpu.returncode, "no lone kernels that were timed on a GPU" in cpu.stderr) == (2, True)
    shutil.copytree(PUBLISHED / "h200/rht", tmp_path / "rht")
    folder_of(tmp_path, "9.0")
    both = narrowbench("estimate", "Qwen3-8B", "--on", tmp_path)
    assert (both.returncode, "the NVIDIA H200 and the New GPU" in both.stderr) == (2, True)


def flattened(value, path=()):
    if isinstance(value, dict | list | tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, own in pairs for k, v in flattened(own, (*path, key)).items()}
    return {path: value}


@pytest.mark.slow
def test_the_shipped_calibrations_are_those_of_the_published_runs():
    fitted = calibrations_of(load_results(run_folders(PUBLISHED)), [])
    made, shipped = (flattened(list(map(asdict, own))) for own in (fitted, published()))
    # The file has four digits, and a fit ends within a tolerance.
    close = {
        key: pytest.approx(value, rel=0.01) if isinstance(value, float | int) else value
        for key, value in shipped.items()
    }
    assert made == close, "run nox -s publish"


@pytest.mark.slow
def test_a_models_servers_on_another_gpu_have_no_part_in_its_measured_error():
    # Without the H200's advice, Qwen3-30B is SGLang's only model there.
    folders = (x for x in run_folders(PUBLISHED) if not x.is_relative_to(PUBLISHED / "h200/advice"))
    results = load_results(list(folders))

    def slowed(row):
        run = results.runs[row.run]
        if not (row.is_server and "H100" in run.gpu and "30B" in run.question.model):
            return row
        return replace(row, kernels=[replace(x, end_us=9 * x.end_us) for x in row.kernels])

    def misses(rows):
        _, h200 = calibrations_of(replace(results, measurements=list(rows)), [])
        return [fit.accuracy.decode.mean for fit in h200.engines.values()]

    (vllm, sglang), before = misses(map(slowed, results.measurements)), misses(results.measurements)
    assert sglang == pytest.approx(before[1], rel=0.01)
    assert vllm > 1.5 * before[0]


@pytest.mark.parametrize(
    ("model", "env", "tokens", "field", "measured", "within"),
    [
        (
            "Qwen3-30B-A3B-FP8",
            "vllm",
            1000,
            "tokens_per_second",
            1107,
            0.1,
        ),  # It waits for the host.
        ("gpt-oss-20b", "sglang", 1000, "cache_tokens", 1_173_746, 0.02),  # It pads MXFP4.
        ("Qwen3-14B-FP8-dynamic", "vllm", 8192, "prefill_us", 276_000, 0.08),  # With its casts.
        ("meta-llama/Llama-3.1-8B-Instruct", "vllm", 1024, "prefill_us", 21_700, 0.1),  # A burst.
    ],
)
def test_an_estimate_is_near_the_h100s_server(model, env, tokens, field, measured, within):
    options = "--on=h100", f"--prompt-tokens={tokens}", "--users=32", "--format=json"
    entries = json.loads(narrowbench("estimate", model, env, *options).stdout)
    assert entries[0][field] == pytest.approx(measured, rel=within)


def test_the_manual_gives_the_measured_error():
    page = (ROOT / "docs/published.md").read_text()
    for gpu in ("H100", "H200"):
        fits = find_calibration(gpu).engines.values()
        for engine, own in zip(("vLLM", "SGLang"), (fit.accuracy for fit in fits), strict=True):
            misses = own.decode, own.prefill, own.tokens_per_second, own.cache_tokens
            cells = " | ".join(f"{100 * x.mean:.2g}% ({100 * x.worst:.2g}%)" for x in misses)
            assert f"| {gpu} | {engine} | {len(own.models)} | {cells} |" in page
    vllm = [find_calibration(gpu).engines["vllm-0.36.0"].accuracy for gpu in ("h100", "h200")]
    steps = [miss for own in vllm for miss in (own.decode, own.prefill)]
    readme = " ".join((ROOT / "README.md").read_text().split())
    mean, worst = max(x.mean for x in steps), max(x.worst for x in steps)
    assert f"up to {mean:.0%} on average, and by {worst:.0%} at worst" in readme
    assert f"up to {max(own.tokens_per_second.worst for own in vllm):.0%} off" in readme
    sglang = [gpu.engines["sglang-0.5.23"].accuracy for gpu in published()]
    worst = max(miss.worst for own in sglang for miss in (own.decode, own.prefill))
    assert f"its steps were up to {worst:.0%} off" in readme


def test_a_rate_that_never_settled_has_no_part_in_the_measured_error():
    text = narrowbench("estimate", "gpt-oss-20b", "vllm", "--on=h100").stdout
    assert "for 4 models left out of the fit" in text
    assert "by 6% on average (10% at worst, but not checked for openai/gpt-oss-20b)" in text


def test_a_busy_host_does_not_make_its_gpu_look_slower():
    # This model's server gave 918 tokens a second on the H200, and 1107 on the H100.
    options = "Qwen3-30B-A3B-FP8", "vllm", "--users=32", "--format=json"
    h100, h200 = (
        json.loads(narrowbench("estimate", *options, "--on", gpu).stdout)[0]["tokens_per_second"]
        for gpu in ("h100", "h200")
    )
    assert h100 < h200 < 1.15 * h100


@pytest.mark.slow
def test_a_reports_page_has_estimates_and_the_published_command_lines():
    page = narrowbench("report", PUBLISHED / "h100", "--suite=moe", "--format=html").stdout
    section = page.partition("<h2>Estimates and command lines</h2>")[2].partition("<h2>")[0]
    assert "<td>openai/gpt-oss-20b<td>vllm-0.36.0<td class=n>32<td class=n>1" in section
    assert "Estimates, not measurements" in section
    assert "vllm serve openai/gpt-oss-20b --moe-backend humming" in section


def test_a_report_of_servers_has_their_figures_and_a_range_for_a_rate_that_never_settled():
    text = (PUBLISHED / "h200/servers/report.md").read_text()
    assert "| sglang/default | 1 | 32 | 1000 | 128 | 2108 | 50.3 | 14.9 | 1053530 |" in text
    assert "| vllm/default | 1 | 32 | 1000 | 128 | 930 to 1301 |" in text


def test_an_estimate_shows_the_published_advice_from_real_servers():
    text = narrowbench("estimate", "Qwen3-30B-A3B-FP8", "vllm", "--on=h100").stdout
    (line,) = (line for line in text.splitlines() if line.startswith("vllm serve"))
    assert line.split()[3:] == [
        *("--compilation-config.max_prefill_cudagraph_capture_tokens", "4096"),
        *("--gpu-memory-utilization", "0.9", "Real", "servers"),
    ]


def test_the_experts_overhead_is_that_of_the_shown_tp_size_and_is_explained():
    text = narrowbench("estimate", "gpt-oss-120b", "sglang", "--on=h100", "--users=16").stdout
    assert "sglang-0.5.23 keeps 26.0 for itself" in text  # 14.6, and 40% of half the experts' 56.7.
    assert "loading experts in mxfp4 loses memory to padding" in text


@pytest.mark.parametrize(
    ("flag", "refusal"),
    [
        ("gpu-memory-utilization=0.9", None),
        ("host=0.0.0.0", "the plan's server has --host 0.0.0.0, which `advise` never gives"),
        ("gpu-memory-utilization=1.0", "--gpu-memory-utilization 1.0, which `advise` never gives"),
    ],
)
def test_a_servers_run_is_reproduced_only_with_flags_that_advise_gives(tmp_path, flag, refusal):
    shutil.copytree(PUBLISHED / "h100/servers/qwen3-30b-a3b-fp8-vllm", tmp_path / "run")
    for file in (tmp_path / "run").glob("*.jsonl.xz"):
        text = lzma.decompress(file.read_bytes()).decode()
        file.write_bytes(lzma.compress(text.replace("vllm/default", f"vllm/{flag}").encode()))
    result = narrowbench("reproduce", tmp_path / "run", "--dry-run")
    assert result.returncode == (2 if refusal else 0), result.stderr
    assert (refusal or "This repeats 8 cells in 3 rounds") in result.stderr


def test_a_report_of_servers_warns_only_of_those_whose_dummy_weights_were_zeros():
    h100 = (PUBLISHED / "h100/servers/report.md").read_text()
    assert "SGLang's quantised dummy weights were mostly zeros" in h100
    bf16 = narrowbench("report", PUBLISHED / "h100/servers/llama-3.1-8b-sglang").stdout
    assert bf16.count("Start-up includes any compiling.\n") == 1


def test_a_model_counts_once_in_the_mean_miss_however_often_it_was_measured():
    miss = fitting._miss({"b": [0.4], "a": [0.1, 0.1, 0.1]})
    assert miss == Miss(mean=0.25, worst=0.4, count=4, models=["a", "b"])
