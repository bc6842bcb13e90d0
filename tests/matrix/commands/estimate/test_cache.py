"""The cache of models that mix full attention with windows or recurrent layers."""

import pytest

from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.reports.analysis.estimate.cache import SequenceCache
from tests.matrix.catalog.models.configs import QWEN_HYBRID
from tests.matrix.commands.estimate.test_models import whole

GEMMA_27B = {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024}
GEMMA_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
QWEN_NEXT = {"model_type": "qwen3_next"}


def cache_of(config, vendor):
    return SequenceCache(whole(config), load_engines().engines[vendor].cache)


@pytest.mark.parametrize(
    ("config", "length", "tokens"),
    [(GEMMA_27B, 131072, 13_564_814), (QWEN_NEXT, 32768, 70_145_861)],
)
def test_the_capacity_is_what_vllm_plans_for_two_terabytes(config, length, tokens):
    each = cache_of(config, "vllm").reported_bytes(length, 8192)
    assert length * 2e12 / each == pytest.approx(tokens, rel=0.02)


@pytest.mark.parametrize(
    ("vendor", "fields", "itemsize"),
    [("sglang", {}, 4), ("vllm", {}, 2), ("vllm", {"mamba_ssm_dtype": "float32"}, 4)],
)
def test_a_state_has_the_type_that_the_model_or_else_the_engine_gives_it(vendor, fields, itemsize):
    # Three blocks of the four have 6 heads, each with a matrix of 16 by 24.
    assert cache_of(QWEN_HYBRID | fields, vendor).state_bytes == 3 * 6 * 16 * 24 * itemsize


def test_sglang_keeps_a_fixed_share_for_states_and_five_for_each_user():
    cache, token, state = cache_of(QWEN_NEXT, "sglang"), 12 * 2048, 36 * 2**21
    assert cache.reported_bytes(32768, 8192) == pytest.approx(1.9 * 32768 * token, rel=0.001)
    assert cache.user_bytes(1000) == pytest.approx(5 * state * 1.9 / 0.9, rel=0.001)
    assert cache.user_bytes(30000) == pytest.approx(1.9 * 30000 * token, rel=0.001)
