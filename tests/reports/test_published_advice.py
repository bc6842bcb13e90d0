"""The published advice, and the figures that the docs quote from it."""

import statistics

import pytest

from narrowbench.matrix.commands.advise.files import advice_of, open_evidence
from narrowbench.matrix.commands.publish import PUBLISHED
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import load_results
from narrowbench.reports.tables.summary import about_rounds
from tests.support import ROOT, narrowbench, strict_json
from tests.support.stored import tables

QWEN_ADVICE = PUBLISHED / "h100/advice/qwen3-30b-a3b-fp8/vllm"


SERVED_ADVICE = [
    QWEN_ADVICE,
    PUBLISHED / "h200/advice/llama-3.1-8b",
    PUBLISHED / "h200/advice/llama-3.1-8b-long-prompts/sglang",
]


def engines_of(folder):
    return advice_of(open_evidence(folder), folder).engines


def test_the_readme_quotes_the_published_advice():
    readme = (ROOT / "README.md").read_text()
    (quoted,) = tables(readme, plain=False)["Which flags should I serve my model with?"]
    pages = (tables((x / "advice.md").read_text(), plain=False) for x in SERVED_ADVICE)
    published = [line for page in pages for (line,) in page.get("1000 tokens in and 128 out", [])]
    for line, measured in zip(quoted, published, strict=True):
        assert measured.pop("Users") == "32"
        assert ({"Gain": "None", "95% interval": "-"} | measured).items() <= line.items()
    (advice,) = engines_of(QWEN_ADVICE)
    assert f"\n{advice.command}\n" in readme
    share = advice.advised.server.cache_tokens / advice.launches[0].server.cache_tokens
    assert f"cost {1 - share:.0%} of the KV cache" in " ".join(readme.split())


def test_the_manual_sets_each_published_search_against_its_verification():
    quoted = tables((ROOT / "docs/published.md").read_text(), plain=False)["Advice"][0]
    engines = [engine for folder in SERVED_ADVICE for engine in engines_of(folder)]
    assert all(engine.checks and all(x.holds for x in engine.checks) for engine in engines)
    printed = (x for engine in engines for x in engine.launches if x.purpose != "tried")
    for line, launch in zip(quoted, printed, strict=True):
        (served,) = launch.served
        rates = (f"{x:.0f}" for x in (served.search_tokens_per_second, served.tokens_per_second))
        interval = " to ".join(f"{x:.2f}" for x in served.speedup_interval or ()) or "-"
        assert list(line.values())[2:] == [launch.purpose, *rates, interval]


def test_the_search_predicted_qwens_verified_rates():
    (advice,) = engines_of(QWEN_ADVICE)
    assert [(check.starts, check.holds) for check in advice.checks] == [(2, True)] * 2
    for (served,) in (advice.launches[0].served, advice.advised.served):
        assert served.search_tokens_per_second == pytest.approx(served.tokens_per_second, rel=0.03)


def test_llamas_lossless_gain_and_its_engines_lead_are_within_the_noise():
    vllm, _ = engines_of(SERVED_ADVICE[1])
    assert [x.is_gain_sure for x in vllm.launches] == [None, False, True]
    text = (SERVED_ADVICE[1] / "advice.md").read_text()
    assert "1.04 times the tokens a second of sglang-0.5.23. That is within the noise" in text


def test_a_servers_starts_are_not_taken_for_a_backends_rounds():
    report = open_report([QWEN_ADVICE], [])
    (line,) = about_rounds(report.results, report.frame)
    assert line == "Backends that could win got up to 2 rounds, and the rest fewer."


ADVISED = {
    "gpt-oss-20b/vllm": {"advised": {"--moe-backend": "humming"}},
}


@pytest.mark.parametrize(
    "run",
    [
        "qwen3-30b-a3b-fp8/sglang",
        *(
            f"{model}/{engine}"
            for model in ("deepseek-v3-tp8", "gpt-oss-20b", "qwen3-32b-fp8")
            for engine in ("vllm", "sglang")
        ),
    ],
)
def test_an_earlier_releases_verification_still_opens(run):
    folder = PUBLISHED / "h100/advice" / run
    (advice,) = advice_of(open_evidence(folder), folder).engines
    assert {x.purpose: x.choices for x in advice.launches[1:]} == ADVISED.get(run, {})
    starts = strict_json((folder / "verification.json").read_text())["starts"]
    assert sum(check.starts for check in advice.checks) == len(starts)
    assert all(check.holds for check in advice.checks)
    default = [start["steps"][0] for start in starts if not start["settings"]["arguments"]]
    first = advice.checks[0].steps[0]
    assert first.device_us == statistics.median(step["device_us"] for step in default)


def test_llama_with_one_scale_gains_from_torch_in_decode():
    folder = PUBLISHED / "h200/advice/llama-3.1-8b-fp8-static/vllm"
    (advice,) = advice_of(open_evidence(folder), folder).engines
    assert [(x.purpose, x.choices) for x in advice.launches[1:]] == [
        ("decode", {"--linear-backend": "torch"})
    ]
    assert advice.launches[1].steps[2].speedup == pytest.approx(1.12, abs=0.005)
    assert [check.holds for check in advice.checks] == [True, True]


def test_llama_with_a_scale_for_each_row_keeps_the_default_and_avoids_humming():
    folder = PUBLISHED / "h200/advice/llama-3.1-8b-fp8-dynamic/vllm"
    (advice,) = advice_of(open_evidence(folder), folder).engines
    assert advice.command == "vllm serve RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic"
    verdicts = [item.verdict for item in advice.flags[0].backends]
    assert verdicts == ["default", "same", "unsupported", "wrong"]


def test_of_the_published_advice_only_deepseek_on_eight_h100s_does_not_fit():
    files = PUBLISHED.rglob("advice.md")
    flagged = {file.parents[1] for file in files if "does not fit" in file.read_text()}
    assert flagged == {PUBLISHED / "h100/advice/deepseek-v3-tp8"}


def test_a_folder_of_models_points_to_a_run_two_levels_down():
    with pytest.raises(ReportError, match=r"did you mean .*/qwen3-32b-fp8/vllm\?$"):
        load_results([PUBLISHED / "h100/advice"])


def test_a_repeat_of_published_advice_says_that_servers_follow():
    said = narrowbench("reproduce", QWEN_ADVICE, "--dry-run").stderr
    assert "Then real servers start" in said
    assert "start again, to verify them" in said
