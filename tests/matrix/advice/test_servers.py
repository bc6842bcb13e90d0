"""From servers' stored rows to command lines."""

import itertools
import math
import statistics
from dataclasses import replace

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Activity
from narrowbench.harness.records.servers import Latency, ServerFacts
from narrowbench.harness.worker.serving.load import counted_windows, varied_lengths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.source import identify_harness
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.planning.server_rounds import server_job
from narrowbench.reports.analysis.advice.server_results import choices_of
from narrowbench.reports.results.load import load_results
from tests.matrix.advice.races import H100, QWEN, STEADY, plan, race, taking
from tests.support import narrowbench

SERVE = f"vllm serve {QWEN}"
GRAPHS = "--compilation-config.max_prefill_cudagraph_capture_tokens"
MARLIN, CACHE = "--moe-backend", "--kv-cache-dtype"
SPARE = "--gpu-memory-utilization 0.9"
FACTS = ServerFacts(captured_tokens=512, step_tokens=8192, cache_tokens=400_000, start_s=50)
LAYERS = ("attention of vllm/default", "moe of vllm/default", "fp8-linear of vllm/default")


def order(model=QWEN, users=(32,), *, verifies=False, prompt_tokens=1000, **options):
    traffic = Traffic(prompt_tokens=prompt_tokens, users=list(users))
    return plan(model, servers={"traffic": traffic, "verifies": verifies}, **options)


def server(gains, host_us=72_000, kernels=LAYERS):
    """The default gives 1000 tokens a second, and a flag multiplies that by its gain.

    A gain may be a function of the cell, and None is a server that fails. On the device, a step
    takes 15 µs for each token.
    """

    def fields(cell):
        rate, choices = 1000 * STEADY[cell.round], choices_of(cell.impl)
        for flag in choices:
            gain = gains.get(flag, 1)
            if (gain := gain(cell) if callable(gain) else gain) is None:
                return {"status": "error", "reason": "the server stopped: it broke"}
            rate *= gain
        facts = replace(FACTS, captured_tokens=int(choices.get(GRAPHS, 512)))
        if GRAPHS in choices:
            facts = replace(facts, cache_tokens=390_000, start_s=120)
        if cell.op == "serving":
            latency = Latency(first_token_ms=2e5 / rate, token_ms=3e4 / rate)
            return {"status": "ok", "server": facts, "samples_us": [1e6 / rate], "latency": latency}
        each = 15 * cell.case["m"] * cell.case["q"] / len(kernels)
        laid = [
            Activity(name=x, start_us=i * each, end_us=(i + 1) * each)
            for i, x in enumerate(kernels)
        ]
        wall = max(laid[-1].end_us, host_us * (cell.case["q"] > facts.captured_tokens))
        return {
            "status": "ok",
            "server": facts,
            "samples_us": [wall],
            "host_us": wall,
            "kernels": laid,
        }

    return fields


def tried(found):
    rows = load_results([found.folder]).measurements
    return list(dict.fromkeys((row.round, row.impl) for row in rows if row.is_server))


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


def test_traffic_that_is_longer_than_the_models_context_is_refused():
    with pytest.raises(UsageError, match=r"make 131128 tokens, .* at most 131072"):
        order("Llama-3.1-8B", prompt_tokens=131_000)
    assert order("Llama-3.1-8B", prompt_tokens=130_000).question.files


@pytest.mark.parametrize(("most", "longest"), [(math.inf, 4800), (4096, 4088), (4000, 4000)])
def test_the_load_varies_its_lengths_only_within_the_servers_context(most, longest):
    totals = list(map(sum, itertools.islice(varied_lengths(3500, 500, most), 2000)))
    assert longest * 0.99 < max(totals) <= min(most, longest + 1)
    assert statistics.mean(totals) == pytest.approx(4000, rel=0.002)


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        ({"rope_scaling": None}, 40960),
        ({"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768}}, 131072),
        ({"rope_parameters": {"factor": 2}}, 81920),
        ({"max_position_embeddings": None}, None),
    ],
)
def test_a_scaled_rope_lengthens_the_context(fields, most):
    config = {"model_type": "qwen3", "hidden_size": 256, "max_position_embeddings": 40960}
    assert Checkpoint("a", "a", config | fields).most_tokens == most


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ([900], []),
        ([1900, 880, 900], [880, 900]),
        ([880, 1900, 1940], []),  # Two stalls in a row.
        ([521, 793, 794, 787], [794, 787]),
        ([880, 1900] * 5, []),
        ([1900, 880] * 6, [1900, 880] * 3),
    ],
)
def test_a_load_ends_with_two_steady_windows_that_are_no_stalls(times, kept):
    assert counted_windows(times) == kept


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


def test_verify_starts_the_shown_servers_in_turn_and_leaves_the_searchs_start_out(tmp_path):
    gains = {GRAPHS: lambda cell: 2 if cell.round == 1 else 1.5}
    found = race(tmp_path, {}, order(verifies=True), server=server(gains))
    names = ["vllm/default", f"vllm/{GRAPHS[2:]}=4096+gpu-memory-utilization=0.9"]
    assert {x for x in tried(found) if x[0] > 1} == {(n, x) for n in (2, 3, 4) for x in names}
    (served,) = found.launch("advised")["served"]
    assert (served["starts"], served["speedup"]) == (3, pytest.approx(1.5))
    assert served["speedup_interval"] == pytest.approx([1.5, 1.5], rel=0.01)
    assert served["search_tokens_per_second"] == pytest.approx(2004)
    assert "Not verified" not in found.text


def test_flags_that_verify_finds_slower_are_withdrawn(tmp_path):
    gains = {GRAPHS: lambda cell: 1.1 if cell.round == 1 else 0.9}
    found = race(tmp_path, {}, order(verifies=True), server=server(gains))
    assert found.command == SERVE
    assert "the advised flags were slower than the first line above, and are" in found.text


def later(gain, first=1.2):
    """A gain that the search sees as `first`. `gain` may give each later start's."""
    gains = gain if isinstance(gain, tuple) else (gain,) * 3
    return lambda cell: (first, *gains)[cell.round - 1]


@pytest.mark.parametrize("gain", [0.98, 1.02])
def test_flags_whose_gain_does_not_come_again_are_withdrawn_without_a_failure(tmp_path, gain):
    found = race(tmp_path, {}, order(verifies=True), server=server({GRAPHS: later(gain)}))
    assert found.command == SERVE
    assert "Measured again, the advised flags gained under 3%, so they are withdrawn" in found.text
    assert "Not verified" not in found.text


@pytest.mark.parametrize(
    ("gain", "verifies", "is_sure"),
    [
        (later((1.0, 1.06, 1.12)), True, False),
        (later(1.06), True, True),
        (1.06, False, False),
        (1.12, False, True),
    ],
)
def test_a_gain_within_the_noise_is_said_to_be_so(tmp_path, gain, verifies, is_sure):
    found = race(tmp_path, {}, order(verifies=verifies), server=server({GRAPHS: gain}))
    assert GRAPHS in found.command
    assert found.launch("advised")["is_gain_sure"] == is_sure
    assert ("The gain is within the noise" in found.text) != is_sure


@pytest.mark.parametrize(("gain", "is_kept"), [(0.8, False), (1.01, False), (1.2, True)])
def test_a_lossy_line_is_verified_against_the_first_line(tmp_path, gain, is_kept):
    gains = {GRAPHS: 2, CACHE: later(gain)}
    found = race(tmp_path, {}, order(verifies=True), server=server(gains))
    assert found.command == f"{SERVE} {GRAPHS} 4096 {SPARE}"
    assert ("Faster still, but lossy" in found.text) == is_kept


@pytest.mark.parametrize(
    ("gains", "graphs"),
    [
        ({MARLIN: 0.8}, False),
        ({MARLIN: later(None, 0.8)}, False),
        ({MARLIN: 0.5, GRAPHS: 1.5}, True),
        ({MARLIN: 0.8, GRAPHS: later(0.9)}, False),
        ({MARLIN: 0.8, GRAPHS: later(None)}, False),
    ],
)
def test_verify_never_falls_back_to_a_default_that_is_wrong(tmp_path, gains, graphs):
    wrong = taking(10, status="wrong", reason="a wrong sum", samples_us=[])
    outcomes = {("moe", "vllm/default"): wrong, "vllm/marlin": taking(50)}
    found = race(tmp_path, outcomes, order(verifies=True), server=server(gains))
    assert found.command == f"{SERVE} {MARLIN} marlin" + f" {GRAPHS} 4096 {SPARE}" * graphs


def test_verify_never_falls_back_to_a_default_that_does_not_start(tmp_path):
    def cramped(cell):
        if "--max-model-len" in choices_of(cell.impl):
            return server({GRAPHS: later(None)})(cell)
        return {"status": "error", "reason": "the server stopped: with the model's max seq len"}

    found = race(tmp_path, {}, order(verifies=True), server=cramped)
    assert found.command == f"{SERVE} --max-model-len auto"


def test_verify_names_a_checked_kernel_that_the_server_did_not_run(tmp_path):
    other = server({}, 0, kernels=[*LAYERS[::2], "another expert kernel"])
    found = race(tmp_path, {}, order(verifies=True), server=other)
    assert "the engine's trace lacks moe of vllm/default." in found.text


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


@pytest.mark.parametrize(("gain", "status"), [(2, 0), (1.5, 1)])
def test_compare_judges_the_servers_of_two_runs(tmp_path, gain, status):
    for name, own in (("old", 2), ("new", gain)):
        race(tmp_path / name, {}, order(verifies=True), server=server({GRAPHS: own}))
    result = narrowbench("compare", tmp_path / "old", tmp_path / "new")
    assert result.returncode == status, result.stderr
    assert ("13 same, 1 slower" if status == 1 else "14 same") in result.stdout
    assert "measured once" in result.stdout
    assert ("Cells to look at" in result.stdout) == bool(status)


def test_compare_does_not_pass_servers_that_started_once(tmp_path):
    race(tmp_path, {}, order(), server=server({GRAPHS: 2}))
    result = narrowbench("compare", tmp_path, tmp_path)
    assert result.returncode == 3
    assert "one start gives no interval; use advise --verify" in result.stdout


@pytest.mark.parametrize(("host_us", "status"), [(80_000, 0), (150_000, 3)])
def test_compare_does_not_pass_a_single_step_that_is_far_slower(tmp_path, host_us, status):
    for name, own in (("old", 72_000), ("new", host_us)):
        race(tmp_path / name, {}, order(verifies=True), server=server({GRAPHS: 2}, own))
    result = narrowbench("compare", tmp_path / "old", tmp_path / "new")
    assert result.returncode == status, result.stdout
    assert ("far slower, in its only round" in result.stdout) == bool(status)
