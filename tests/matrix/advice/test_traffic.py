"""The load on a server: its lengths, its limit, and the windows that count."""

import itertools
import math
import statistics

import pytest

from narrowbench.harness.worker.serving.load import counted_windows, varied_lengths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.layers import Checkpoint
from tests.matrix.advice.server_rows import (
    order,
)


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
