"""Make the rows that servers would give, if each flag had the gain that a test chooses."""

from dataclasses import replace

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.results import Activity
from narrowbench.harness.records.servers import Latency, ServerFacts
from narrowbench.reports.analysis.advice.server_results import choices_of
from narrowbench.reports.results.load import load_results
from tests.matrix.advice.races import QWEN, STEADY, plan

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
