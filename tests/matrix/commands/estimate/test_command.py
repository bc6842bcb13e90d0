"""`narrowbench estimate`, as a user runs it."""

import json
import shlex
import subprocess
import sys

import pytest

from narrowbench.matrix.commands.estimate.calibrations import CALIBRATING_RUN, find_calibration
from tests.matrix.catalog.models.configs import LLAMA
from tests.support import ROOT, narrowbench

LLAMA_70B = "RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic"


def entries(*arguments, **wanted):
    result = narrowbench("estimate", *arguments, "--format=json")
    assert result.returncode == 0, result.stderr
    return [x for x in json.loads(result.stdout) if wanted.items() <= x.items()]


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_capital_k_is_1024_tokens():
    traffic = "--prompt-tokens=2K", "--output-tokens=1k", "--users=1"
    (entry,) = entries("Qwen3-8B", "vllm", "--on=h200", *traffic, is_default=True)
    assert entry["cache_bytes"] == (2048 + 1000) * 36 * 2 * 8 * 128 * 2


def test_a_llama_70b_in_fp8_needs_two_h100s_at_32k_tokens():
    options = "vllm", "--on=H100", "--prompt-tokens=32k", "--users=1"
    one, two = entries(LLAMA_70B, *options, is_default=True)
    assert [(x["tp_size"], x["fits"], x["smallest_tp_size"]) for x in (one, two)] == [
        (1, False, 2),
        (2, True, 2),
    ]
    # 80 blocks keep a key and a value for each of 8 heads of 128, in two bytes.
    assert (one["cache_bytes"], two["cache_bytes"]) == (32128 * 327_680, 32128 * 163_840)
    assert one["weight_bytes"] == pytest.approx(72.67e9, rel=0.001)  # Its files' size.
    text = narrowbench("estimate", LLAMA_70B, *options).stdout
    assert "An estimate, not a measurement" in text
    assert "It needs 2 GPUs for 1 user. On several GPUs it will be slower than this" in text
    assert "With an FP8 cache in vllm-0.36.0, it needs 1 GPU for 1 user." in text
    assert two["cache_users"] == two["cache_tokens"] // 32128 == 8
    assert "Left out: communication between GPUs" in text
    assert "for 4 models left out of the fit, on the NVIDIA H100 80GB HBM3, the estimate" in text


def test_a_fit_that_is_tight_or_needs_a_shorter_context_says_so():
    def text(*options):
        return narrowbench("estimate", LLAMA_70B, "vllm", "--on=h100", *options).stdout

    tight, roomy = (text("--prompt-tokens=32K", f"--users={users}") for users in (8, 4))
    assert "For 8 users in vllm-0.36.0, it only just fits, with 0.0 GiB to spare" in tight
    assert "only just" not in roomy
    # In the second, only the FP8 cache fits on one GPU.
    for options in (["--users=1"], ["--users=1", "--prompt-tokens=32k"]):
        assert "starts only with a shorter limit, such as --max-model-len auto" in text(*options)
    assert "--max-model-len" not in roomy


def test_a_gain_that_rests_on_the_wait_for_the_host_is_also_given_without_it():
    options = "gpt-oss-120b", "vllm", "--on=h200", "--users=128"
    (own,), (other,) = (entries(*options, format=x, kv_format="bf16") for x in ("mxfp4", "nvfp4"))
    gain = other["tokens_per_second"] / own["tokens_per_second"]
    unhindered = gain * other["host_slowdown"] / own["host_slowdown"]
    assert unhindered < 1 < gain
    text = narrowbench("estimate", *options).stdout
    assert f"({gain:.2f}x, or {unhindered:.2f}x)" in text
    assert "the second is what the format gives once neither server waits" in text


def test_the_answer_claims_no_gain_that_needs_other_flags():
    text = narrowbench("estimate", "Qwen3-8B", "vllm", "--on=h100", "--users=16").stdout
    assert "(1.14x, or 1.30x)" in text
    assert "it gives 1.1 times the tokens a second" in text


@pytest.mark.parametrize(
    ("model", "gpu", "is_doubted"),
    [("Llama-3.1-8B", "h200", True), ("Qwen3-30B-A3B-FP8", "h100", False)],
)
def test_a_published_line_whose_gain_was_within_the_noise_is_marked(model, gpu, is_doubted):
    text = narrowbench("estimate", model, "vllm", "--on", gpu).stdout
    line = next(line for line in text.splitlines() if line.startswith("vllm serve"))
    assert line.endswith("Real servers" + "; the gain was within the noise" * is_doubted)


def test_a_published_lossy_line_follows_the_first_and_is_marked():
    text = narrowbench("estimate", "Llama-3.1-8B", "vllm", "--on=h200").stdout
    first, lossy = (line for line in text.splitlines() if line.startswith("vllm serve"))
    assert "fp8" not in first
    assert lossy.endswith("--kv-cache-dtype fp8  Real servers; faster, but lossy")


@pytest.mark.parametrize("on", [["--on=h100", "--on=h200"], ["--on=h100,h200,h100"]])
def test_several_gpus_each_get_their_estimate(on):
    options = "Qwen3-8B", "vllm", "--users=1"
    apart = [x for gpu in ("h100", "h200") for x in entries(*options, "--on", gpu, is_default=True)]
    assert entries(*options, *on, is_default=True) == apart
    assert [x["gpu"] for x in apart] == ["NVIDIA H100 80GB HBM3", "NVIDIA H200"]


def test_each_format_has_its_size_and_its_error():
    found = entries("Qwen3-8B", "--on=h200", "--users=1", env="vllm-0.36.0")
    by_format = {(x["format"], x["kv_format"]): x for x in found}
    plain, small = by_format["bf16", "bf16"], by_format["fp8-block", "fp8"]
    assert [x for x in found if x["is_default"]] == [plain]
    assert plain["weight_bytes"] == pytest.approx(2 * 8.19e9, rel=0.001)
    assert small["weight_bytes"] == plain["weight_bytes"] - 36 * 4096 * (10240 + 3 * 12288)
    assert 2 * small["cache_bytes"] == plain["cache_bytes"]
    assert small["decode_us"] < plain["decode_us"]
    assert (small["weight_error"], small["cache_error"]) == pytest.approx((0.037, 0.053), abs=0.002)


def test_a_format_that_the_sizes_or_the_attention_rule_out_is_not_offered():
    found = entries("gpt-oss-20b", "vllm", "--on=h200", "--users=1")
    # Its width of 2880 is no multiple of 128, and its attention has sinks.
    assert not {x["format"] for x in found} & {"fp8-block", "int4"}
    assert {x["kv_format"] for x in found} == {"bf16", "fp8"}


def test_the_answer_says_what_quantising_gains_and_hides_the_caches_that_gain_nothing():
    options = "Qwen3-8B", "vllm", "--on=h100", "--users=1"
    plain, small = (entries(*options, format=x, kv_format="bf16") for x in ("bf16", "fp8-channel"))
    gain = small[0]["tokens_per_second"] / plain[0]["tokens_per_second"]
    text = narrowbench("estimate", *options).stdout
    assert f"the most usual kind of FP8, in vllm-0.36.0 it gives {gain:.1f} times the" in text
    assert "8 other formats are no faster" in text
    assert "turboquant" not in text


def test_experts_stay_whole_where_tp_would_cut_their_blocks():
    options = "Qwen3-235B-A22B-FP8", "vllm", "--on=h100", "--prompt-tokens=32000", "--users=16"
    whole, share = entries(*options, is_default=True)
    assert (share["tp_size"], share["ep_size"], share["fits"]) == (8, 8, True)
    assert share["weight_bytes"] == pytest.approx(whole["weight_bytes"] / 8, rel=0.005)
    assert 6 < whole["prefill_us"] / share["prefill_us"] < 8  # Each GPU runs all the norms.
    (wide,) = entries(*options, "--tp-sizes=16", format="bf16", kv_format="bf16")
    assert wide["fits"]


def test_a_tp_size_that_cuts_a_dense_layers_blocks_is_skipped_unless_it_is_asked_for(tmp_path):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"hidden_size": 8192, "num_attention_heads": 8, "intermediate_size": 128 * 3001}
    model = saved(
        tmp_path, LLAMA | sizes | {"num_hidden_layers": 12, "quantization_config": blocks}
    )
    found = entries(model, "vllm", "--on=h100", "--users=1", is_default=True)
    assert [(x["tp_size"], x["smallest_tp_size"]) for x in found] == [(1, None)]
    result = narrowbench("estimate", model, "--on=h100", "--tp-sizes=2")
    assert (result.returncode, "cuts its fp8-block blocks of 128" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["h100-sxm", "NVIDIA H100 80GB HBM3", "H200 SXM5 141GB"])
def test_a_published_card_is_found_by_its_longer_names(name):
    assert find_calibration(name).gpu.split()[1] in name.upper()


def test_published_advice_is_shown_only_for_its_own_gpu_and_where_it_fits():
    line = "vllm serve openai/gpt-oss-20b --moe-backend humming"
    assert line in narrowbench("estimate", "gpt-oss-20b", "--on=h100").stdout
    assert line not in narrowbench("estimate", "gpt-oss-20b", "--on=h200").stdout
    too_large = narrowbench("estimate", "DeepSeek-V3", "--on=h100", "--tp-sizes=8").stdout
    assert "does not fit" in too_large
    assert "vllm serve" not in too_large


def test_a_size_far_from_those_measured_is_named(tmp_path):
    text = narrowbench("estimate", saved(tmp_path, LLAMA), "--on=h200", "--users=1").stdout
    assert "Far outside what was measured, so the error may be larger: bf16 dense with n" in text
    assert "Far outside" not in narrowbench("estimate", "Qwen3-8B", "--on=h200").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("Qwen3-8B --on a100", "run vllm sglang --dry-run --on a100"),
        ("Qwen3-8B --on 4090 --users 16", "take 15.3 GiB, and the cache for this traffic 2.5 for"),
        ("Qwen3-8B --on a100", "add their memory, as in --on a100-80gb"),
        (f"{LLAMA_70B} --on A100-SXM4-40GB --users 1", "only just fits, with 0.4 GiB"),
        (f"{LLAMA_70B} --on a100-80gb --users 128", "It needs 2 GPUs for 128 users."),
        ("Qwen3-8B --on h100 h200", "For several GPUs, repeat --on"),
        ("Qwen3-8B --on h100-pcie", "no times for the H100 PCIE"),
        ("Qwen3-8B --on h200-nvl", "no times for the H200 NVL"),
        ("llama-70b-fp8 --on h200", f"did you mean {LLAMA_70B}?"),
        ("Qwen3-8B --on mi300x", "Only NVIDIA's are supported"),
        ("Qwen3-8B torch --on h200", "those are vllm-0.36.0 and sglang-0.5.23"),
        ("Qwen3-8B --on h200 --prompt-tokens 50000", "takes at most 40960"),
        ("Qwen3-8B --on h200 --prompt-tokens 1.5k", "not a number of tokens, such as 500 or 32k"),
        ("Qwen3-8B --on h200 --output-tokens 1", "1 is not from 2 to 1048576"),
        ("Qwen3-8B --on h200 --prompt-tokens 2000k", "2000k is not from 1 to 1048576"),
        ("Qwen3-8B --on h200 --tp-sizes 3", "3 does not divide"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_reason(arguments, words):
    result = narrowbench("estimate", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layer_types": ["chunked_attention"] * 4}, "would leave out some attention"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "int8-w8a16 dense"),
    ],
)
def test_a_model_whose_time_is_unknown_gets_no_estimate(tmp_path, fields, words):
    config = LLAMA | {"model_type": "qwen3", **fields}
    result = narrowbench("estimate", saved(tmp_path, config), "--on=h200")
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_advise_without_a_gpu_points_here():
    result = narrowbench("advise", "Qwen3-8B", "--python", sys.executable, "vllm", "--gpu=99")
    if "names none of" in result.stderr:
        pytest.skip("this machine has a GPU")
    assert result.returncode == 1
    assert result.stderr.endswith("narrowbench estimate Qwen3-8B --on h200\n")


def test_it_imports_no_slow_library():
    code = (
        "import sys; from narrowbench.matrix import cli\n"
        "assert cli.main(['estimate', 'gpt-oss-120b', '--on', 'h200']) == 0\n"
        "print(sorted({'torch', 'pandas', 'numpy', 'scipy', 'requests'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.splitlines()[-1] == "[]"


def test_the_run_for_a_new_gpu_is_in_the_manual_and_plans_an_a100s_kernels():
    assert CALIBRATING_RUN in (ROOT / "docs/models.md").read_text()
    result = narrowbench(*shlex.split(CALIBRATING_RUN)[1:], "--dry-run", "--on=a100")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["fp8-linear", "vllm/default"] in rows
    assert ["int4-gemm", "vllm/marlin"] in rows
    assert ["attention", "bf16", "vllm/default"] in rows
