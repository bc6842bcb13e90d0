"""A whole model's memory, and estimates of every architecture that can be read."""

import math

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import architectures, lookup
from narrowbench.matrix.catalog.models.layers import Checkpoint
from narrowbench.matrix.catalog.models.whole_model import whole_model
from narrowbench.matrix.commands.estimate.calibrations import find_calibration
from narrowbench.matrix.commands.estimate.command import estimate
from narrowbench.reports.analysis.estimate.work import work_of
from narrowbench.reports.tables.estimate import screen
from tests.matrix.catalog.models.configs import FAMILIES, LLAMA, NEMOTRON


def whole(config):
    checkpoint = Checkpoint("mine", "mine", config)
    return whole_model(checkpoint, checkpoint.on_one_gpu())


def default_of(name, env="vllm", **traffic):
    checkpoint, gpu = lookup.find_one(name).checkpoint, find_calibration("h200")
    found, _ = estimate(checkpoint, gpu, [env], Traffic(**traffic), [1], with_formats=False)
    return found.engines[0].entries


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Llama-3.1-8B-Instruct", 2 * 8.030e9),
        ("Qwen3-30B-A3B", 2 * 30.53e9),
        ("gpt-oss-120b", 65.25e9),
        ("Mistral-Large", 2 * 122.6e9),
    ],
)
def test_a_model_weighs_what_its_published_files_do(name, size):
    assert default_of(name)[0].weight_bytes == pytest.approx(size, rel=0.002)


@pytest.mark.parametrize("name", lookup.load_models().configs)
def test_every_built_in_model_is_read_whole(name):
    assert lookup.find_one(name).checkpoint.on_one_gpu().attention_left_out == []


def test_a_mistrals_window_is_in_every_block_and_mistral_large_has_none():
    small = Checkpoint("mine", "mine", {"model_type": "mistral", "sliding_window": 4096})
    shares = (x.on_one_gpu() for x in (small, lookup.find_one("Mistral-Large").checkpoint))
    found = [(layer.window, layer.count) for share in shares for layer in share.attention]
    assert found == [(4096, 32), (0, 88)]


def test_a_head_that_is_the_embedding_counts_once():
    config = LLAMA | {"vocab_size": 1000}
    tied = whole(config | {"tie_word_embeddings": True})
    assert whole(config).weight_bytes - tied.weight_bytes == 2 * 1000 * 256
    assert whole(config | {"model_type": "gemma"}).other_bytes == 0  # It ties them unless told.


def test_a_vision_encoders_weights_count():
    vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    model = whole({"model_type": "llava", "text_config": LLAMA, "vision_config": vision})
    assert model.weight_bytes - whole(LLAMA).weight_bytes == 2 * 3 * (4 * 64 * 64 + 2 * 64 * 96)
    assert model.left_out == ["the vision encoder's time"]


def test_a_small_gemmas_embeddings_for_each_block_count():
    assert whole({"model_type": "gemma4_text"}).weight_bytes == pytest.approx(
        10154355712, rel=0.005
    )


def test_a_latent_size_that_an_engine_may_expand_gets_no_estimate():
    checkpoint = Checkpoint("mine", "mine", {"model_type": "minicpm3", "v_head_dim": 64})
    with pytest.raises(UsageError, match="latent size of 288"):
        estimate(checkpoint, find_calibration("h200"), [], Traffic(), [])


def test_experts_without_a_gate_have_two_matrices():
    checkpoint = Checkpoint("mine", "mine", NEMOTRON)
    (real,) = (x for x in checkpoint.on_one_gpu().layers if x.kind == "moe")
    (counted,) = (x for x in whole(NEMOTRON).layers if x.kind == "moe")
    assert 3 * counted.case["n"] == 2 * real.n


def test_a_checkpoint_may_ask_for_an_fp8_cache():
    scheme = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    assert whole(LLAMA | {"quantization_config": scheme}).kv_format == "fp8"


@pytest.mark.parametrize(("env", "kept"), [("vllm", 128), ("sglang", 0.8 * 1128)])
def test_window_layers_keep_as_many_tokens_as_their_engine_gives_them(env, kept):
    (entry,) = default_of("gpt-oss-20b", env, users=[1])
    assert entry.cache_bytes == round(12 * 2048 * (1128 + kept))


def test_under_expert_parallelism_the_gpus_share_the_work_of_the_experts():
    case = {"m": 5, "n": 768, "k": 2048, "experts": 128, "top_k": 8}
    share = work_of("bf16 moe", case | {"experts": 16, "ep_size": 8})
    assert [8 * part for part in share] == pytest.approx(list(work_of("bf16 moe", case)))


def test_a_prefills_work_counts_the_scores_that_the_window_and_the_mask_allow():
    case = {"m": 1, "q": 5, "context": 9, "heads": 1, "kv_heads": 1, "head_dim": 64, "window": 7}
    one = work_of("bf16 prefill attention", case | {"q": 2, "context": 2}).flops / 3
    assert work_of("bf16 prefill attention", case).flops == one * (5 + 6 + 7 + 7 + 7)


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen3-30B-A3B-FP8", "gpt-oss-20b", "DeepSeek-V3"])
def test_more_users_take_longer_steps_and_never_beat_their_decode(name):
    found = default_of(name, users=[1, 2, 7, 32, 200, 1000])
    times = [entry.decode_us for entry in found]
    assert times == sorted(times)
    assert all(x.tokens_per_second < 1e6 * x.users / x.decode_us for x in found)


@pytest.mark.slow
def test_every_config_that_can_be_read_is_estimated_or_refused_with_a_reason():
    types = architectures.tables()[0]["types"]
    configs = [*FAMILIES.values(), *({"model_type": kind} for kind in types)]
    gpu, traffic, answered = find_calibration("h200"), Traffic(prompt_tokens=100, users=[4]), 0
    for config in configs:
        checkpoint = Checkpoint("mine", "mine", config)
        try:
            checkpoint.on_one_gpu()
        except UsageError:
            continue
        try:
            found, _ = estimate(checkpoint, gpu, [], traffic, [])
        except UsageError as error:
            reason = str(error)
        else:
            reason, answered = "", answered + 1
            entries = [entry for engine in found.engines for entry in engine.entries]
            assert all(0 < x.decode_us * x.tokens_per_second < math.inf for x in entries)
            assert "An estimate" in screen(found)[0]
        assert not reason or reason.startswith("no estimate for mine: it would leave out"), reason
    assert answered > 100
