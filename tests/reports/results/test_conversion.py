"""Rows from before reasons had codes. Their sentences here are as those releases wrote them."""

import string

import pytest

from narrowbench.harness.records.reasons import SENTENCES, STEPS, Reason
from narrowbench.reports.results.conversion import converted
from tests.support import ROOT
from tests.support.stored import row

DOUBT = (
    "This adapter is not yet proven on compute capability 9.0, so the fault may be narrowbench's."
)
SLICE = f"probe strided-rows at 72x384x1024: row 1 is nan. {DOUBT} To replay: narrowbench run a"


@pytest.mark.parametrize(
    ("status", "text", "code", "fields"),
    [
        (
            "unsupported",
            "needs compute capability 10.0 or later; this GPU is 9.0",
            "other-gpu",
            {"needed": "10.0 or later", "found": "9.0"},
        ),
        (
            "unsupported",
            "needs M to be a multiple of 32; it is 100",
            "not-a-multiple",
            {"axis": "M", "needed": "32", "found": "100"},
        ),
        (
            "unsupported",
            "needs a newer driver: the wheel has this kernel only as PTX from a later CUDA",
            "old-driver",
            {},
        ),
        ("error", "no result: the run stopped before this cell", "not-reached", {}),
        ("error", "KeyError: {x}", "error", {"message": "KeyError: {x}"}),
        (
            "wrong",
            SLICE,
            "wrong",
            {"step": "probe", "probe": "strided-rows", "shape": "72x384x1024"}
            | {"message": "row 1 is nan", "unproven_on": "9.0", "replay": "narrowbench run a"},
        ),
    ],
)
def test_a_sentence_gets_its_code_and_reads_as_it_did(status, text, code, fields):
    found = converted(row("a/x", None, status=status, reason=text))
    assert found.cause == Reason(code, fields)
    assert found.reason == str(found.cause) == text


@pytest.mark.parametrize(
    ("library", "probe", "caveats"),
    [
        ("vllm 0.26.0", "strided-rows", ["vllm-cutlass-slice"]),
        ("vllm 0.27.0", "strided-rows", []),
        ("vllm 0.26.0", "long-sums", []),
    ],
)
def test_a_script_explains_an_old_fault_only_for_its_release_and_probe(library, probe, caveats):
    old = row("vllm/cutlass", None, status="wrong", reason=SLICE, library=library, probe=probe)
    found = converted(old)
    assert (found.status, found.caveats) == ("wrong", caveats)
    assert bool(found.cause.blame) is not bool(caveats)


@pytest.mark.parametrize(("seed", "caveats"), [(None, ["vllm-cutlass-slice"]), (1, [])])
def test_a_time_from_before_the_probes_gets_the_caveats_that_they_would_find(seed, caveats):
    old = row("vllm/cutlass", 10, library="vllm 0.26.0", check_seed=seed)
    assert converted(old).caveats == caveats


def test_a_code_of_a_later_release_falls_back_on_its_sentence():
    later = row("a/x", None, status="wrong", reason="it sulks", cause=Reason("sulks"))
    assert converted(later).cause == Reason("wrong", {"message": "it sulks"})


def test_the_manual_lists_every_code_with_its_fields():
    lines = (ROOT / "docs/results.md").read_text().splitlines()
    for code, sentence in (SENTENCES | STEPS).items():
        names = [code, *(name for _, name, *_ in string.Formatter().parse(sentence) if name)]
        assert any(all(f"`{name}`" in line for name in names) for line in lines), code
