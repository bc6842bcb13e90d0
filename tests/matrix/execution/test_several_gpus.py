"""Workers on two cards. The driver is fake."""

import itertools
import os
from collections import defaultdict

import pynvml
import pytest

from narrowbench.harness.records.results import METHODS, Gpu, Process
from narrowbench.harness.worker.precompile.tuning import BusyTuning
from narrowbench.matrix.base.errors import NoGpuError, UsageError
from narrowbench.matrix.execution.gpus import find_gpus
from narrowbench.matrix.planning.gpu_split import split
from narrowbench.matrix.planning.run_spec import make_run_spec
from narrowbench.matrix.planning.selection import Selection
from narrowbench.reports.results.load import load_results
from narrowbench.reports.tables.provenance import moving_warnings
from tests.support import ROOT, STUB, contenders, fake_nvml, rounds_by_m, stored_lines, wait_until
from tests.support.engines import jittery_run, slow_run
from tests.support.fake_nvml import UUIDS
from tests.support.forked import Forked
from tests.support.stored import row, write


@pytest.mark.parametrize(
    ("requested", "visible", "expected"),
    [
        ("all", None, UUIDS),
        ("all", "1", UUIDS[1:]),
        ("all", "1,7,0", UUIDS[1:]),
        ("1, 0", "0", UUIDS[::-1]),
        ("0,GPU-aaaa", None, UUIDS[:1]),
        ("0,", None, UsageError),
        ("all", "", NoGpuError),
    ],
)
def test_the_gpu_option_takes_several(monkeypatch, requested, visible, expected):
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if isinstance(expected, list):
        assert [gpu.uuid for gpu in find_gpus("cuda", requested)] == expected
    else:
        with pytest.raises(expected):
            find_gpus("cuda", requested)


def test_two_models_cannot_share_a_run(monkeypatch):
    fake_nvml.install(monkeypatch.setattr)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: handle[:8])
    with pytest.raises(UsageError, match="one GPU model, but --gpu names GPU-aaaa and GPU-bbbb"):
        find_gpus("cuda", "0,1")


@pytest.mark.parametrize("count", [1, 3, 8])
def test_the_whole_matrix_splits_evenly_and_by_shape(count):
    plan = make_run_spec([], Selection(), METHODS["cuda"], 3, lift_gates=False).plan
    shares, cards = split(plan, count), defaultdict(set)
    assert sorted(cell.key for share in shares for cell in share) == sorted(c.key for c in plan)
    for card, share in enumerate(shares):
        assert len(share) == pytest.approx(len(plan) / count, rel=0.15)
        for cell in (cell for cell in share if cell.role != "ceiling"):
            cards[cell.suite, cell.parts.shape].add(card)
    assert {len(own) for own in cards.values()} == {1}


@pytest.fixture
def start(tmp_path):
    watched = {"TEST_KERNEL_LOG": f"{tmp_path}/log", "TEST_KERNEL_HOLD": f"{tmp_path}/hold"}

    def start(name, gpus, *options):
        command = ["run", "torch", *options, "--gpu", gpus, "--jobs=1"]
        return Forked(
            ROOT / "narrowbench",
            [*command, "--python", STUB, "--out", tmp_path / name],
            outputs=(os.devnull, tmp_path / f"{name}.said"),
            env=os.environ | watched,
            prepare=fake_nvml.install,
        )

    return start


def calls(folder):
    """The card, the process and M of each, in order."""
    log = folder / "log"
    return [line.split()[:3] for line in log.read_text().splitlines()] if log.exists() else []


def test_two_cards_work_at_once_and_rivals_share_one(start, tmp_path):
    (tmp_path / "hold").touch()
    host = start("out", "0,1", *slow_run(1, 2, 3, 4), "--rounds=2", "--max-rounds=2")
    wait_until(lambda: {"3", "4"} <= {m for _, _, m in calls(tmp_path)})
    (tmp_path / "hold").unlink()

    assert host.wait() == 0
    assert [row["status"] for row in contenders(tmp_path / "out")] == ["ok"] * 16
    assert {(m, card) for card, _, m in calls(tmp_path)} == set(zip("1234", UUIDS * 2, strict=True))


@pytest.mark.slow
def test_on_gpus_each_card_gives_its_own_noisy_cells_three_more_rounds(start, tmp_path):
    assert start("out", "0,1", *jittery_run(1, 2, 3, 4)).wait() == 0
    found = rounds_by_m(tmp_path / "out")
    assert {m: rounds[-1] for m, rounds in found.items()} == {1: 3, 2: 4, 3: 6, 4: 6}
    said = (tmp_path / "out.said").read_text()
    assert "on GPU-aaaa1111, round 4 of at most 6, for 1 noisy cell" in said
    assert "on GPU-bbbb2222, round 4 of at most 6, for 2 noisy cells" in said


@pytest.mark.slow
def test_a_second_command_waits_for_a_card_until_the_first_is_killed(start, tmp_path):
    (tmp_path / "hold").touch()
    first = start("first", "0", *slow_run(3))
    wait_until(lambda: calls(tmp_path))
    second = start("second", "0,1", *slow_run(1, 2))
    wait_until(lambda: len(stored_lines(tmp_path / "second")) == 2)
    assert "Waiting for GPU-aaaa1111," in (tmp_path / "second.said").read_text()
    assert [m for _, _, m in calls(tmp_path)] == ["3", "2", "2"]
    first.kill()

    assert second.wait() == 0
    on_the_first_card = [pid for card, pid, _ in calls(tmp_path) if card == UUIDS[0]]
    assert [len(list(own)) for _, own in itertools.groupby(on_the_first_card)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("second_m", "packages", "warning"),
    [
        (2, {}, None),
        (1, {}, "1 shape was measured on more than one card"),
        (2, {"lib": "2"}, "The packages of env-1 changed during the run."),
    ],
)
def test_a_run_that_was_resumed_elsewhere_says_so(tmp_path, second_m, packages, warning):
    same = {"run": "run", "env": "env-1", "runner": "venv", "lock_digest": "1", "python": "3.12"}
    same |= dict.fromkeys(["image_id", "cuda", "nvcc"]) | {"lock_differences": []}
    processes = [
        Process(**same, process=card, packages=own, gpu=Gpu(name="G", capability="9.0", card=card))
        for card, own in (("a", {}), ("b", packages))
    ]
    rows = [row("x/one", 10, 1, process="a"), row("x/two", 10, second_m, process="b")]
    found = moving_warnings(load_results([write(tmp_path, rows, processes)]))
    assert [warning in text for text in found] == [True] * bool(warning)


def test_a_worker_leaves_the_tuning_mark_of_another_cards_helpers(tmp_path):
    first, second = BusyTuning(tmp_path, busy=True), BusyTuning(tmp_path, busy=True)
    first.forget()
    (tuned_while_busy := tmp_path / "kernel.best_config").touch()
    BusyTuning(tmp_path, busy=False).forget()
    assert tuned_while_busy.exists()
    second.forget()
    assert list(tmp_path.iterdir()) == []
