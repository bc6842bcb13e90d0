"""From stored results to command lines."""

import json
import shlex
from dataclasses import replace

import pytest

from narrowbench.harness.records.reasons import Reason
from narrowbench.harness.records.results import Activity
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models.lookup import load_models
from narrowbench.matrix.commands.report import open_report
from narrowbench.matrix.planning.advice_rounds import next_stage
from narrowbench.reports.analysis.advice.backend_selection import crossings
from narrowbench.reports.results.load import load_results
from narrowbench.reports.tables import summary
from tests.matrix.advice.races import H100, QWEN, Advised, plan, race, taking
from tests.support import ROOT

SERVE = f"vllm serve {QWEN}"
QUICK = plan(quick=True)  # Steps of 1 and 4096 tokens.
NOISY = (1, 1.06, 0.94, 1.03, 0.97, 1)


def test_a_clear_winner_for_each_flag_goes_into_one_command_line(tmp_path):
    found = race(tmp_path, {"vllm/marlin": taking(80), "vllm/linear-cutlass": taking(50)})
    assert found.command == f"{SERVE} --moe-backend marlin --linear-backend cutlass"
    assert f"```sh\n{found.command}\n```" in found.text

    # 48 blocks, each with the experts, two dense layers and attention.
    assert [step["time_us"] for step in found.launch("default")["steps"]] == [48 * 400] * 5
    for step in found.launch("advised")["steps"]:
        assert (step["time_us"], step["speedup"]) == (48 * 280, pytest.approx(400 / 280))
        low, high = step["speedup_interval"]
        assert 1.4 < low < 400 / 280 < high < 1.45
    phases = [step["phase"] for step in found.launch("advised")["steps"]]
    assert phases == ["decode"] * 3 + ["prefill"] * 2
    assert "The sums leave out: sampling; the embedding" in found.text
    slow = "--moe-backend flashinfer_cutlass, humming; --linear-backend humming; --attention"
    assert f"--slow adds them: {slow}" in found.text


@pytest.mark.parametrize(
    ("capability", "value"), [("9.0", "flashinfer_deepgemm"), ("10.0", "flashinfer_cutlass")]
)
def test_slow_is_offered_only_for_backends_that_this_gpu_has(tmp_path, capability, value):
    order, gpu = plan("Qwen3-32B-FP8", ["sglang"], quick=True), replace(H100, capability=capability)
    found = race(tmp_path, {}, order, gpu=gpu)
    assert f"--slow adds them: --fp8-gemm-backend {value};" in found.text


def test_sglangs_nvfp4_layers_have_a_flag_only_on_blackwell(tmp_path):
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    config = load_models().configs["Qwen/Qwen3-8B"] | {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    order = plan(tmp_path, ["sglang"], quick=True)
    faster, gpu = {"sglang/linear-flashinfer-cudnn": taking(50)}, replace(H100, capability="10.0")
    blackwell = race(tmp_path / "new", faster, order, gpu=gpu)
    assert blackwell.command.endswith(" --fp4-gemm-backend flashinfer_cudnn")

    cause = Reason.of("other-gpu", needed="10.0 or later", found="9.0")
    refused = {"status": "unsupported", "cause": cause, "reason": str(cause)}
    outcomes = {(x.op, x.impl): lambda _: refused for x in order.plan if "nvfp4" in x.op}
    hopper = race(tmp_path / "old", outcomes, order)
    assert "Keep the default:" in hopper.text
    assert "--fp4-gemm-backend" not in hopper.text
    assert "the nvfp4 layers (qkv" in hopper.text


def test_sglang_gets_its_own_words_and_the_variable_that_was_measured(tmp_path):
    order = plan("DeepSeek-V3", ["sglang"], tp_sizes=[8], ep_sizes=[4], quick=True)
    found = race(tmp_path, {"sglang/deepgemm-compact": taking(70)}, order)
    assert found.command == (
        "SGLANG_DEEPGEMM_STANDARD_LAYOUT=compact sglang serve --model-path deepseek-ai/DeepSeek-V3 "
        "--tp-size 8 --ep-size 4 --moe-runner-backend deep_gemm"
    )
    assert "communication between GPUs" in found.engine["left_out"]


def test_vllm_shares_a_model_in_its_own_words(tmp_path):
    found = race(tmp_path, {}, plan(tp_sizes=[2], ep_sizes=[2], quick=True))
    assert found.command == f"{SERVE} --tensor-parallel-size 2 --enable-expert-parallel"


@pytest.mark.parametrize(
    ("outcome", "verdict", "rounds"),
    [
        (taking(99), "tie", 3),
        (taking(98), "tie", 6),  # Beyond doubt, but too small to carry over to another card.
        (taking(95, NOISY), "inconclusive", 6),
        (taking(110), "slower", 1),
        (taking(80), "advised", 3),
        (taking(94, (1, 1.03, 0.97, 1, 1, 1)), "advised", 6),
    ],
)
def test_rounds_go_where_the_decision_is(tmp_path, outcome, verdict, rounds):
    found = race(tmp_path, {"vllm/marlin": outcome}, QUICK)
    assert found.backends("verdict")["marlin"] == verdict
    assert found.backends("rounds")["marlin"] == rounds
    assert found.backends("rounds")["auto"] == max(rounds, 3)
    assert found.backends("rounds", flag=1) == {
        "auto": 3,
        "deep_gemm": 1,
        "cutlass": 1,
        "triton": 1,
        "marlin": 1,
        "humming": 0,
    }
    assert found.command == SERVE + " --moe-backend marlin" * (verdict == "advised")
    assert ("Keep the default:" in found.text) == (verdict != "advised")


@pytest.mark.parametrize(("at_1024", "rounds"), [(105, 3), (120, 1)])
def test_a_backend_that_clearly_loses_a_step_of_each_phase_is_dropped(tmp_path, at_1024, rounds):
    times = {1: 150, 16: 100, 128: 100, 1024: at_1024, 4096: 80}
    found = race(tmp_path, {"vllm/marlin": taking(times)})
    assert found.backends("rounds")["marlin"] == rounds
    assert found.backends("verdict")["marlin"] == "mixed"


def test_two_winners_that_are_close_both_get_more_rounds(tmp_path):
    found = race(tmp_path, {"vllm/marlin": taking(50.1), "vllm/cutlass": taking(50)}, QUICK)
    assert found.command == f"{SERVE} --moe-backend cutlass"
    assert (found.backends("verdict")["marlin"], found.backends("rounds")["marlin"]) == (
        "faster",
        6,
    )


def test_a_flag_that_selects_the_defaults_own_kernels_is_no_advice(tmp_path):
    kernels = [Activity(name="moe of vllm/default", start_us=0, end_us=1)]
    found = race(tmp_path, {("moe", "vllm/triton"): taking(90, kernels=kernels)}, QUICK)
    assert (found.command, found.backends("rounds")["triton"]) == (SERVE, 1)
    assert "The default already runs triton." in found.text


@pytest.mark.parametrize(
    ("status", "in_round", "words"),
    [
        ("wrong", 1, "Avoid --linear-backend cutlass: its output was wrong (qkv, at M = 4096)."),
        ("wrong", 3, "Avoid --linear-backend cutlass"),
        ("unsupported", 1, "Refused here, or replaced by another kernel: cutlass."),
        ("timeout", 2, "Failed: cutlass."),
    ],
)
def test_one_bad_cell_rules_out_the_fastest_backend(tmp_path, status, in_round, words):
    def outcome(cell):
        is_bad = (cell.case["n"], cell.case["m"], cell.round) == (5120, 4096, in_round)
        return {"status": status, "reason": "the cause"} if is_bad else taking(10)(cell)

    found = race(
        tmp_path, {"vllm/linear-cutlass": outcome, "vllm/linear-triton": taking(90)}, QUICK
    )
    assert found.command == f"{SERVE} --linear-backend triton"
    assert words in found.text
    assert "(qkv, at M = 4096): the cause" in found.text


def test_a_time_that_a_report_would_not_rank_is_no_advice(tmp_path):
    found = race(
        tmp_path,
        {"vllm/marlin": taking(10, input_bytes=10**12)},
        QUICK,
        gpu=replace(H100, peak_gb_s=3000, l2_bytes=1 << 20),
    )
    assert found.command == SERVE
    assert found.backends("fault")["marlin"]["reason"].startswith("not ranked")


def test_a_wrong_default_gives_way_to_the_fastest_right_backend(tmp_path):
    wrong = {("moe", "vllm/default"): taking(100, status="wrong"), "vllm/marlin": taking(150)}
    found = race(tmp_path, wrong, QUICK)
    assert found.command == f"{SERVE} --moe-backend marlin"
    assert "Avoid the default for the expert layers" in found.text


def test_a_default_with_no_time_leaves_its_flag_alone(tmp_path):
    late = {("moe", "vllm/default"): taking(100, status="timeout"), "vllm/marlin": taking(10)}
    found = race(tmp_path, late, QUICK)
    assert found.command == SERVE
    assert "Keep the default" not in found.text
    assert "the fp8-block layers (experts)" in found.engine["left_out"]


@pytest.mark.parametrize(
    ("middle", "crossing"), [([102], 1300), ([100], 1000), ([98], 830), ([100, 100], 1000)]
)
def test_the_lead_changes_on_the_side_of_a_near_tie_that_the_tie_shows(middle, crossing):
    rival = {100: 125, **dict(zip((1000, 2000), middle, strict=False)), 20000: 80}
    times = {tokens: [time] for tokens, time in rival.items()}
    assert crossings(times, {tokens: [100] for tokens in times}) == [crossing]


def test_where_decode_and_prefill_disagree_the_default_stays_and_the_crossing_is_given(tmp_path):
    times = {1: 60, 16: 70, 128: 80, 1024: 125, 4096: 150}
    found = race(tmp_path, {"vllm/deepgemm": taking(times, kernel_error=0.065)})
    decode = found.launch("decode")
    assert (found.command, decode["command"]) == (SERVE, f"{SERVE} --moe-backend deep_gemm")
    assert decode["crossings"] == [360]  # Halfway from 128 to 1024, in logarithms.
    assert "If decode matters most (the lead changes near 360 tokens):" in found.text
    assert (
        "--moe-backend deep_gemm raises the error of the expert layers from 4% to 6.5%, since it "
        "requantises the weights to power-of-two scales."
    ) in found.text


@pytest.mark.parametrize(("decodes", "flags"), [(1, " --moe-backend deep_gemm"), (9, "")])
def test_a_mix_trades_one_step_for_another(tmp_path, decodes, flags):
    outcomes = {
        ("moe", "vllm/default"): taking({8: 100, 512: 1000}),
        "vllm/deepgemm": taking({8: 150, 512: 700}),
        **dict.fromkeys(["vllm/triton", "vllm/cutlass", "vllm/marlin"], taking(5000)),
        "vllm/flashinfer-trtllm": taking(1, status="unsupported"),
    }
    found = race(tmp_path, outcomes, plan(ms=[512, *[8] * decodes]))
    assert found.command == SERVE + flags
    if flags:
        assert found.launch("advised")["mix_speedup"] == pytest.approx(1700 / 1450)
        assert "For your mix, these layers are 1.17x ±" in found.text


def test_no_speedup_rests_on_launch_cost(tmp_path):
    outcomes = {("moe", "vllm/default"): taking(100, host_us=300), "vllm/marlin": taking(80)}
    found = race(tmp_path, outcomes, plan(ms=[4096]))
    assert [step["speedup"] for step in found.backends("steps")["marlin"]] == [1.25]


def test_cheap_launching_does_not_make_up_for_a_slower_kernel(tmp_path):
    outcomes = {("moe", "vllm/default"): taking(100, host_us=300), "vllm/marlin": taking(120)}
    found = race(tmp_path, outcomes, plan(ms=[4096]))
    assert (found.command, found.backends("verdict")["marlin"]) == (SERVE, "slower")


def test_a_wide_interval_is_given_by_its_ends(tmp_path):
    found = race(tmp_path, {"vllm/default": taking(100, (1, 2, 0.5, 1, 1, 1))}, plan(ms=[1]))
    low, high = found.launch("default")["steps"][0]["time_interval"]
    assert f"| 19200 ({low:.0f} to {high:.0f}) |" in found.text


def test_a_report_does_not_take_the_rounds_of_a_race_for_noise_or_for_a_lack(tmp_path):
    race(tmp_path, {"vllm/marlin": taking(80)}, QUICK)
    report = open_report([tmp_path], [])
    assert summary.about_rounds(report.results, report.frame) == [
        "Backends that could win got up to 3 rounds, and the rest fewer."
    ]


def test_the_h100s_own_rows_leave_deepgemm_to_a_real_server(tmp_path):
    rows = load_results([ROOT / "reports/published/h100/main"]).measurements
    qwen = [r for r in rows if (r.case.get("n"), r.case.get("format")) == (768, "fp8-block")]

    def as_published(impl):
        own = {(r.case["m"], r.round): r for r in qwen if r.impl == impl}
        names = "samples_us", "host_us", "kernels", "kernel_error"
        return lambda cell: {name: getattr(own[cell.case["m"], cell.round], name) for name in names}

    impls = "vllm/default", "vllm/triton", "vllm/deepgemm"
    outcomes = {("moe", impl): as_published(impl) for impl in impls}
    found = race(tmp_path, outcomes, plan(quick=True, impls=["vllm/triton", "vllm/deepgemm"]))
    assert [launch["command"] for launch in found.engine["launches"]] == [SERVE]
    assert found.backends("verdict")["deep_gemm"] == "mixed"
    assert "so this is an estimate, and a server may gain nothing." in found.text
    assert "Not tried in this run: --moe-backend cutlass, marlin" in found.text


@pytest.mark.parametrize("winner", [None, "vllm/marlin"])
def test_only_a_fallback_tile_that_would_run_points_to_tune(tmp_path, winner):
    outcomes = {("moe", "vllm/default"): taking(100, tuned=False), winner: taking(50)}
    found = race(tmp_path, outcomes, plan(quick=True, tp_sizes=[2]))
    assert (f"narrowbench tune {QWEN} vllm-0.36.0 --tp-sizes 2" in found.text) == (not winner)


def test_an_interrupted_race_advises_nothing_early_and_knows_what_it_lacks(tmp_path):
    outcomes = {"vllm/marlin": taking(50)}
    whole = load_results([race(tmp_path / "whole", outcomes, QUICK).folder]).measurements
    found = race(tmp_path / "cut", outcomes, QUICK, most_rows=1 + len(whole) - 10)
    assert (found.command, found.backends("verdict")["marlin"]) == (SERVE, "unfinished")
    assert "Keep the default" not in found.text
    assert {cell.key for cell in next_stage(found.folder)} == {row.key for row in whole[-10:]}


def test_a_race_that_stopped_in_its_first_round_has_no_times(tmp_path):
    found = race(tmp_path, {"vllm/marlin": taking(50)}, QUICK, most_rows=10)
    assert (found.command, found.launch("default")["steps"]) == (SERVE, [])
    assert "no advice, since the default has no time (unfinished)" in found.text


def test_a_local_models_name_stays_text_and_its_path_is_not_stored(tmp_path):
    (model := tmp_path / "my $(model) ```").mkdir()
    (model / "config.json").write_text(json.dumps(load_models().configs[QWEN]))
    race(tmp_path / "out", {}, plan(model, quick=True))
    found = Advised(tmp_path / "out")
    assert shlex.split(found.command) == ["vllm", "serve", model.name]
    assert f"````sh\n{found.command}\n````" in found.text
    assert "Put the model's path in place of its name." in found.text
    assert str(tmp_path) not in (found.folder / "run.jsonl").read_text()


@pytest.mark.parametrize("fuses", [True, False])
def test_deepseeks_shared_expert_is_summed_as_sglangs_default_runs_it(tmp_path, fuses):
    def default(cell):
        is_refused = cell.case.get("routing") == "shared" and not fuses
        refusal = {"status": "unsupported", "reason": "apart", "samples_us": []}
        return refusal if is_refused else taking(100)(cell)

    order = plan("DeepSeek-V3", ["sglang"], tp_sizes=[8], quick=True)
    step = race(tmp_path, {"sglang/default": default}, order).launch("default")["steps"][0]
    apart = sum(x.count for x in order.question.as_served(is_fused=False).layers if x.op)
    # Fused, each of the 58 expert blocks lacks the shared expert's two products.
    assert step["time_us"] == pytest.approx(100 * (apart - 2 * 58 * fuses))


def test_a_backend_that_another_flag_rules_out_gives_way_to_the_next(tmp_path, monkeypatch):
    flag = load_engines().engines["vllm"].flags[0]
    deepgemm = next(backend for backend in flag.backends if backend.value == "deep_gemm")
    monkeypatch.setitem(deepgemm.only_with, "--linear-backend", ["cutlass"])
    experts = {"vllm/deepgemm": taking(50), ("moe", "vllm/triton"): taking(70)}
    assert race(tmp_path / "alone", experts).command.endswith("--moe-backend triton")
    both = race(tmp_path / "both", experts | {"vllm/linear-cutlass": taking(50)})
    assert both.command.endswith("--moe-backend deep_gemm --linear-backend cutlass")
