"""How `--verify` starts its engines. They are real processes, of a toy."""

import itertools
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import requests

from narrowbench.harness.adapters.vllm import engine
from narrowbench.harness.records.engine_steps import EngineJob, KernelSum
from narrowbench.matrix.base import source
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.truncation import cut_down
from narrowbench.matrix.commands.advise import verify
from narrowbench.matrix.commands.advise.files import open_evidence, read_verification
from narrowbench.matrix.execution.options import ExecutionOptions
from tests.matrix.advice.races import QWEN, plan, race, taking

MARLIN = ["--moe-backend", "marlin"]


@pytest.fixture
def started(tmp_path, monkeypatch, private_cache):
    order, folder, stage_harness = plan(quick=True), tmp_path / "out", source.stage_harness
    race(folder, {"vllm/marlin": taking(80)}, order)
    (folder / "logs").mkdir()

    def with_toy(stage):
        stage_harness(stage)
        shutil.copy(Path(__file__).with_name("toy_server.py"), stage / "narrowbench")

    monkeypatch.setattr(source, "stage_harness", with_toy)
    monkeypatch.setattr(verify, "_FUNCTION", "toy_server:run_engine")
    monkeypatch.setenv("TEST_SHARED", str(tmp_path))

    def start(trouble="", **options):
        monkeypatch.setenv("TEST_TROUBLE", trouble)
        evidence, cut = open_evidence(folder), cut_down(lookup.find_one(QWEN).checkpoint, 1)
        where = ExecutionOptions(pythons=[sys.executable], **{"jobs": 6} | options)
        verify.verify(replace(order, device="cpu"), where, evidence, cut, folder)
        turns = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
        return read_verification(evidence, folder).starts, turns

    return start


def test_engines_get_ready_together_and_are_timed_one_at_a_time(started):
    starts, turns = started()
    assert [start.settings.arguments for start in starts] == [[], MARLIN] * 3
    assert [arguments for *_, arguments in turns] == [[], MARLIN] * 3
    assert max(ready for ready, *_ in turns) < turns[0][1]
    assert all(first[2] < second[1] for first, second in itertools.pairwise(turns))
    assert starts[0].steps[0].functions == {"marlin": KernelSum(4, 320)}
    assert started() == (starts, turns)


@pytest.mark.slow
def test_an_engine_that_fails_among_others_is_tried_alone(started):
    starts, _ = started("crowded")
    assert [start.settings.arguments for start in starts] == [[]] * 3 + [MARLIN] * 3
    assert not any(start.failure for start in starts)


@pytest.mark.slow
def test_an_engine_that_hangs_costs_the_others_nothing(started):
    starts, _ = started("hangs", timeout_s=5)
    failures = [start.failure for start in starts]
    assert failures == [None] * 3 + ["the worker ended with no result within 5 s"]


def test_batches_are_even_and_an_engine_that_tunes_starts_alone():
    job = EngineJob(vendor="", config={}, side_files={}, arguments=[], variables={}, steps=[])
    assert [len(verify.next_batch([job] * 6, room)) for room in (1, 4, 5, 6, 9)] == [1, 3, 3, 6, 6]
    tuning = replace(job, arguments=["--moe-backend", "flashinfer_cutlass"])
    assert verify.next_batch([job, tuning], 9) == [job]


def test_vllm_is_given_no_server_to_ask_for_kernels():
    with pytest.raises(requests.exceptions.InvalidSchema):
        requests.Session().get_adapter(engine.ENGINE.variables["FLASHINFER_CUBINS_REPOSITORY"])
