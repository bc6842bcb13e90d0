"""The search: which servers start, and the command lines that follow from their rows."""

from dataclasses import replace

import pytest

from narrowbench.harness.records.reasons import Reason
from narrowbench.matrix.base.source import identify_harness
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.planning.server_rounds import server_job
from narrowbench.reports.analysis.advice.server_results import choices_of
from narrowbench.reports.results.load import load_results
from tests.matrix.advice.races import H100, QWEN, race, taking
from tests.matrix.advice.server_rows import (
    CACHE,
    GRAPHS,
    MARLIN,
    SERVE,
    SPARE,
    order,
    server,
    tried,
)
from tests.support import narrowbench


def test_where_the_gpu_waits_for_the_host_graphs_are_advised_with_their_cost(tmp_path):
    found = race(tmp_path, {}, order(), server=server({GRAPHS: 1.9}))
    assert found.command == f"{SERVE} {GRAPHS} 4096 {SPARE}"
    (served,) = found.launch("advised")["served"]
    assert (served["users"], served["is_measured"]) == (32, True)
    assert served["speedup"] == pytest.approx(1.9)
    assert "| 32 | 1904 (1002) | 1.90x | 105 (200) | 15.8 (29.9) |" in found.text
    assert "a KV cache of 390,000 tokens, against 400,000." in found.text
    assert "started in 120 s, against 50" in found.text
    assert "Any compiling is in those times" in found.text
    assert "gain less on a host with a faster CPU" in found.text
    assert found.engine["captured_tokens"] == 512
    # 15.4 of the 72 ms are on the device, in three equal parts.
    assert f"AAAAEEEDDDD{'.' * 39}  prefill of 1024 tokens, 72.0 ms" in found.text


def test_a_dry_run_of_a_finished_search_promises_servers_only_to_verify(tmp_path):
    race(tmp_path, {}, order(), harness=identify_harness(), server=server({GRAPHS: 1.9}))
    again = ["advise", QWEN, "vllm", "--users=32", "--resume", "--dry-run", "--out", tmp_path]
    said = narrowbench(*again).stderr
    assert "Dry run: 0 measurements of 0 cells" in said
    assert "would start" not in said
    assert "each printed server would then start" in narrowbench(*again, "--verify").stderr


@pytest.mark.parametrize(("host_us", "size"), [(20_000, "2048"), (0, None)])
def test_graphs_are_tried_only_as_far_as_the_host_is_slower_than_the_gpu(tmp_path, host_us, size):
    found = race(tmp_path, {}, order(), server=server({GRAPHS: 1.2}, host_us))
    assert found.command == SERVE + f" {GRAPHS} {size} {SPARE}" * bool(size)
    assert any("cudagraph" in impl for _, impl in tried(found)) == bool(size)


@pytest.mark.parametrize(
    ("gain", "is_advised"), [(1.1, True), (1.02, False), (0.9, False), (None, False)]
)
def test_a_backend_that_wins_alone_is_advised_only_if_the_server_gains(tmp_path, gain, is_advised):
    found = race(tmp_path, {"vllm/marlin": taking(50)}, order(), server=server({MARLIN: gain}, 0))
    assert (1, "vllm/moe-backend=marlin") in tried(found)
    assert found.command == SERVE + " --moe-backend marlin" * is_advised
    assert ("--moe-backend marlin: the server stopped: it broke" in found.text) == (gain is None)


def test_flags_under_which_the_server_breaks_in_a_large_step_are_not_advised(tmp_path):
    def fragile(cell):
        if GRAPHS in choices_of(cell.impl) and cell.case.get("q") == 4096:
            cause = Reason.of("server-failed", message="CUDA out of memory")
            return {"status": "error", "cause": cause, "reason": str(cause)}
        return server({GRAPHS: 2})(cell)

    found = race(tmp_path, {}, order(), server=fragile)
    assert found.command == SERVE
    assert f"{SPARE}: the server stopped: CUDA out of memory" in found.text


def test_a_backend_that_saves_too_little_of_a_step_gets_no_server(tmp_path):
    fast = {"vllm/default": taking(1), "vllm/marlin": taking(0.5)}
    found = race(tmp_path, fast, order(), server=server({MARLIN: 2}, 0))
    assert (found.command, found.backends("verdict")["marlin"]) == (SERVE, "advised")
    assert not any("marlin" in impl for _, impl in tried(found))


def test_a_backend_that_only_noise_keeps_from_winning_gets_a_server(tmp_path):
    noisy = {"vllm/marlin": taking(50, rounds=(1, 0.1, 1.9, 0.1, 1.9, 1))}
    found = race(tmp_path, noisy, order(), server=server({MARLIN: 1.2}, 0))
    assert found.backends("verdict")["marlin"] == "inconclusive"
    assert found.command == f"{SERVE} --moe-backend marlin"


def test_a_gain_over_a_default_that_never_settled_is_marked(tmp_path):
    def stalling(cell):
        is_stalled = cell.op == "serving" and not choices_of(cell.impl)
        return server({GRAPHS: 2})(cell) | {"notes": ["still changing"] * is_stalled}

    found = race(tmp_path, {}, order(), server=stalling)
    assert [found.launch(x)["served"][0]["is_steady"] for x in ("default", "advised")] == [
        False,
        True,
    ]
    assert "With the default flags, the rate never settled" in found.text


def test_a_format_whose_error_was_not_measured_is_not_called_exact(tmp_path):
    outcomes = {("fp8-linear", "vllm/default"): taking(50, format_error=None)}
    spec = order("meta-llama/Llama-3.1-8B-Instruct", with_slow=True)
    found = race(tmp_path, outcomes, spec, server=server({}, 0))
    assert "| fp8-block | 6.50 | - |" in found.text


def test_a_flag_that_slows_one_number_of_users_is_not_advised(tmp_path):
    gains = {GRAPHS: lambda cell: 0.9 if cell.case.get("users") == 1 else 2}
    found = race(tmp_path, {}, order(users=(1, 32)), server=server(gains))
    assert found.command == SERVE
    assert "![What does each server give?](advice.svg)" in found.text


def test_a_wrong_backend_gets_no_server_and_a_wrong_default_gives_way(tmp_path):
    wrong = taking(10, status="wrong", reason="a wrong sum", samples_us=[])
    outcomes = {("moe", "vllm/default"): wrong, "vllm/cutlass": wrong, "vllm/marlin": taking(150)}
    found = race(tmp_path, outcomes, order(), server=server({MARLIN: 0.8}, 0))
    assert found.command == f"{SERVE} --moe-backend marlin"
    assert not any("cutlass" in impl for _, impl in tried(found))


def test_a_default_that_cannot_be_checked_alone_does_not_stop_the_advice(tmp_path):
    absent = taking(10, status="unsupported", reason="no cubins", samples_us=[])
    outcomes = {("moe", "vllm/default"): absent, "vllm/marlin": taking(150)}
    found = race(tmp_path, outcomes, order(), server=server({MARLIN: 1.2, GRAPHS: 1.5}))
    assert found.command == f"{SERVE} {GRAPHS} 4096 {SPARE} --moe-backend marlin"


def test_a_default_that_lacks_its_cubins_gives_way_to_a_backend_that_starts(tmp_path):
    def offline(cell):
        if MARLIN in choices_of(cell.impl):
            return server({}, 0)(cell)
        return {"status": "error", "reason": "the server stopped: Artifact not found locally"}

    lacking = taking(100, lacked_kernel="FlashInferCuteDSL")
    outcomes = {("moe", "vllm/default"): lacking, "vllm/marlin": taking(150)}
    found = race(tmp_path, outcomes, order(verifies=True), server=offline)
    assert found.command == f"{SERVE} --moe-backend marlin"
    (served,) = found.launch("advised")["served"]
    assert (served["starts"], served["speedup"]) == (3, None)
    assert "The default server failed, so no gain is given." in found.text


def test_a_cache_too_small_for_the_longest_sequence_gets_a_line_that_starts(tmp_path):
    def cramped(cell):
        if "--max-model-len" in choices_of(cell.impl):
            return server({GRAPHS: 1.5})(cell)
        refusal = "To serve at least one request with the model's max seq len (40960), (3.75 GiB"
        return {"status": "error", "reason": f"the server stopped: ValueError: {refusal}"}

    found = race(tmp_path, {}, order(), server=cramped)
    assert found.command == f"{SERVE} --max-model-len auto {GRAPHS} 4096 {SPARE}"


def test_the_lossy_line_is_second_and_has_its_error(tmp_path):
    def attention(cell):
        errors = {"format_error": 0.03} if cell.case["kv_format"] == "fp8" else {}
        return taking(100, **errors)(cell)

    outcomes = {("attention", "vllm/default"): attention, "vllm/flash-attn": taking(10)}
    gains = {CACHE: 1.5, "--attention-backend": 1.2}
    found = race(tmp_path, outcomes, order(), server=server(gains, 0))
    assert found.command == f"{SERVE} --attention-backend FLASH_ATTN"
    # That backend was not checked with this cache.
    assert found.launch("lossy")["command"] == f"{SERVE} {CACHE} fp8"
    assert [launch["is_lossy"] for launch in found.engine["launches"]] == [False, False, True]
    assert "--kv-cache-dtype adds 5%, on Gaussian inputs. Task accuracy is not" in found.text


def test_a_cache_format_whose_kernel_is_wrong_is_not_tried(tmp_path):
    def attention(cell):
        is_fp8 = cell.case["kv_format"] == "fp8"
        return {"status": "wrong", "reason": "bad"} if is_fp8 else taking(100)(cell)

    outcomes = {("attention", "vllm/default"): attention}
    found = race(tmp_path, outcomes, order(), server=server({CACHE: 2}, 0))
    assert tried(found) == [(1, "vllm/default")]


def test_a_bf16_model_gets_a_table_of_formats_and_a_line_that_quantises(tmp_path):
    outcomes = {
        "torch/bf16": taking(100),
        ("w8a8-gemm", "vllm/default"): taking(50, format_error=0.03),
        ("int4-gemm", "vllm/default"): taking({32: 40, 1024: 125}, format_error=0.12),
    }
    model = "meta-llama/Llama-3.1-8B-Instruct"
    found = race(tmp_path, outcomes, order(model), server=server({"--quantization": 1.4}, 0))
    assert found.command == f"vllm serve {model}"
    assert found.launch("lossy")["command"] == f"{found.command} --quantization fp8 {CACHE} fp8"
    assert "| bf16 | 13.0 | 0 | 1.00x | 1.00x |" in found.text
    assert "| fp8-channel | 6.50 | 3.00 | 2.00x | 2.00x |" in found.text
    assert "| int4 | 3.25 | 12.0 | 2.50x | 0.80x |" in found.text


def test_a_prompt_that_is_longer_than_a_step_gets_a_larger_step_tried(tmp_path):
    gains = {"--max-num-batched-tokens": 1.1}
    found = race(tmp_path, {}, order(prompt_tokens=30_000), server=server(gains, 0))
    assert found.command == f"{SERVE} --max-num-batched-tokens 16384"


def test_a_model_that_does_not_fit_gets_pipeline_stages_and_is_an_estimate(tmp_path):
    small = replace(H100, memory_bytes=24 << 30)
    found = race(tmp_path, {}, order(), gpu=small, server=server({}, 0))
    assert found.command == f"{SERVE} --pipeline-parallel-size 2"
    (served,) = found.launch("default")["served"]
    assert (served["tokens_per_second"], served["is_measured"]) == (pytest.approx(501), False)
    assert "An estimate from one GPU's share" in found.text

    results = load_results([found.folder])
    job = server_job(*results.runs.values(), next(x for x in results.measurements if x.is_server))
    assert (job.arguments, '"num_hidden_layers": 24' in job.files["config.json"]) == ([], True)


def test_a_default_that_does_not_start_leaves_the_lone_layers_advice_as_an_estimate(tmp_path):
    def broken(cell):
        return {"status": "error", "reason": "the server stopped: MemoryError: too large"}

    found = race(tmp_path, {"vllm/marlin": taking(50)}, order(verifies=True), server=broken)
    assert (found.command, tried(found)) == (f"{SERVE} --moe-backend marlin", [(1, "vllm/default")])
    assert "so this is an estimate, and a server may gain nothing. The server failed:" in found.text


def test_a_servers_rows_are_exported_but_never_ranked_as_kernels(tmp_path):
    report = open_report([race(tmp_path, {}, order(), server=server({GRAPHS: 2})).folder], [])
    assert "serving" in set(report.frame["op"])
    assert {section.first["suite"] for section in report.sections} == {
        "moe",
        "fp8-gemm",
        "attention",
    }


def foreseen(tmp_path, outcomes, spec, fields):
    """Give each start, and the servers that were foreseen before each."""
    starts, seen = [], []

    def noting(cell):
        if cell.op == "serving":
            starts.append((cell.round, cell.impl))
            seen.append([(x[0].round, x[0].impl) for x in spec.likely_servers(tmp_path)])
        return fields(cell)

    race(tmp_path, outcomes, spec, server=noting)
    return starts, seen


@pytest.mark.parametrize("gain", [1.9, 0.9])
def test_a_search_in_which_no_backend_stays_is_foreseen_whole(tmp_path, gain):
    fields = server({GRAPHS: gain, MARLIN: 0.9, CACHE: 1.2})
    starts, seen = foreseen(tmp_path, {"vllm/marlin": taking(50)}, order(verifies=True), fields)
    assert len(starts) == (13 if gain > 1 else 10)
    assert set(starts[:4]) < set(seen[0])
    assert len(seen[0]) == 8
    assert [own[0] for own in seen] == starts
    assert seen[4] == starts[4:]  # Those of --verify.


@pytest.mark.parametrize("gain", [1, 1.2])
def test_the_smaller_graphs_of_a_model_with_a_slow_prefill_are_foreseen(tmp_path, gain):
    starts, seen = foreseen(tmp_path, {}, order(), server({GRAPHS: gain}, host_us=20_000))
    assert "=2048+" in starts[1][1]
    assert set(starts) < set(seen[0])
