"""`--verify` keeps or withdraws the lines that the search found."""

import pytest

from narrowbench.reports.analysis.advice.server_results import choices_of
from tests.matrix.advice.races import race, taking
from tests.matrix.advice.server_rows import (
    CACHE,
    GRAPHS,
    LAYERS,
    MARLIN,
    SERVE,
    SPARE,
    order,
    server,
    tried,
)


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
