"""`compare` on two runs of `advise`."""

import pytest

from tests.matrix.advice.races import race
from tests.matrix.advice.server_rows import GRAPHS, order, server
from tests.support import narrowbench


@pytest.mark.parametrize(("gain", "status"), [(2, 0), (1.5, 1)])
def test_compare_judges_the_servers_of_two_runs(tmp_path, gain, status):
    for name, own in (("old", 2), ("new", gain)):
        race(tmp_path / name, {}, order(verifies=True), server=server({GRAPHS: own}))
    result = narrowbench("compare", tmp_path / "old", tmp_path / "new")
    assert result.returncode == status, result.stderr
    assert ("13 same, 1 slower" if status == 1 else "14 same") in result.stdout
    assert "measured once" in result.stdout
    assert ("Cells to look at" in result.stdout) == bool(status)


def test_compare_does_not_pass_servers_that_started_once(tmp_path):
    race(tmp_path, {}, order(), server=server({GRAPHS: 2}))
    result = narrowbench("compare", tmp_path, tmp_path)
    assert result.returncode == 3
    assert "one start gives no interval; use advise --verify" in result.stdout


@pytest.mark.parametrize(("host_us", "status"), [(80_000, 0), (150_000, 3)])
def test_compare_does_not_pass_a_single_step_that_is_far_slower(tmp_path, host_us, status):
    for name, own in (("old", 72_000), ("new", host_us)):
        race(tmp_path / name, {}, order(verifies=True), server=server({GRAPHS: 2}, own))
    result = narrowbench("compare", tmp_path / "old", tmp_path / "new")
    assert result.returncode == status, result.stdout
    assert ("far slower, in its only round" in result.stdout) == bool(status)
