from dataclasses import replace

import pytest

from narrowbench import load_frame
from narrowbench.harness.records.results import Gpu, Process
from narrowbench.reports.compare import compare
from narrowbench.reports.compare.sides import open_side
from narrowbench.reports.compare.verdicts import Verdict
from tests.support.stored import markdown_of, rounds, row, tables, write

GPU = Gpu(name="Test GPU", capability="9.0", card="a", peak_gb_s=3000, l2_bytes=50_000_000)
PROCESS = Process(
    **dict.fromkeys(["image_id", "cuda", "nvcc"]),
    **dict.fromkeys(["run", "runner", "lock_digest", "python"], "x"),
    process="p",
    env="env-1",
    gpu=GPU,
    packages={},
    lock_differences=[],
)
# 1000 TFLOPS.
MATMUL = row(
    "torch/fp8", 1000, suite="ceilings", op="fp8-unscaled-gemm", role="ceiling", flops=10**12
)


def stored(folder, *rows):
    return write(folder, [replace(item, process="p") for item in (*rows, MATMUL)], [PROCESS])


@pytest.mark.parametrize(
    ("work", "why"),
    [
        ({"input_bytes": 29_000_000}, None),
        ({"input_bytes": 31_000_000}, "memory bus"),
        # Half of L2 may hold the last writes.
        ({"input_bytes": 20_000_000, "output_bytes": 34_000_000}, None),
        ({"input_bytes": 20_000_000, "output_bytes": 36_000_000}, "memory bus"),
        ({"flops": 14 * 10**9}, None),
        ({"flops": 16 * 10**9}, "tensor cores"),
    ],
)
def test_a_time_beyond_physics_is_named(tmp_path, work, why):
    frame = load_frame(stored(tmp_path, row("lib/quick", 10, **work)))
    found = frame.loc[frame["impl"] == "lib/quick"].iloc[0]
    assert (found["status"], found["time_us"]) == ("ok", 10)
    assert why in found["unranked"] if why else frame["unranked"].isna().all()


@pytest.mark.parametrize("sign", [{"input_bytes": 10**9}, {"unranked": "widens the weights"}])
def test_an_unranked_row_wins_nothing_and_shows_no_time(tmp_path, sign):
    text = markdown_of(stored(tmp_path, row("lib/cheat", 7.77, **sign), row("lib/fair", 20)))
    assert "7.77" not in text
    (listed,) = tables(text)["Not measured, by kernel"][0]
    assert (listed["Implementation"], listed["Status"]) == ("lib/cheat", "not ranked")


def test_a_cell_that_stops_being_ranked_fails_the_gate(tmp_path):
    old = stored(tmp_path / "old", *rounds("lib/a", [20] * 3))
    new = stored(tmp_path / "new", *rounds("lib/a", [5] * 3, unranked="widens the weights"))
    (cell,) = compare(open_side(str(old)), open_side(str(new)), 0.03).cells
    assert (cell.verdict, cell.reason) == (Verdict.BROKEN, "not ranked: widens the weights")


def test_a_row_that_the_host_holds_back_is_marked(tmp_path):
    text = markdown_of(stored(tmp_path, row("lib/a", 10, host_bound=True), row("lib/b", 20)))
    assert ("10.0⌛" in text.replace(" ", "").replace("*", ""), text.count("⌛")) == (True, 4)


def test_a_release_whose_time_is_not_ranked_is_no_upgrade(tmp_path):
    rows = rounds("lib/a", [20] * 3, env="lib-1")
    rows += rounds("lib/a", [7.77] * 3, env="lib-2", unranked="widens the weights")
    text = markdown_of(write(tmp_path, rows))
    assert "lib-1 to lib-2: worse for lib/a. Of 1 cell, 1 now failing." in text
    assert "7.77" not in text


def test_a_time_that_is_not_ranked_is_not_set_against_another_gpus(tmp_path):
    one = write(tmp_path / "a", [row("lib/a", 20), row("lib/b", 30)], run="a")
    rows = [row("lib/a", 7.77, unranked="widens the weights"), row("lib/b", 15)]
    text = markdown_of(one, write(tmp_path / "b", rows, run="b", gpu="Another GPU"))
    assert "15.0 µs (2.00x)" in text
    assert "7.77" not in text


def test_a_later_run_that_does_not_rank_a_cell_retires_its_earlier_time(tmp_path):
    first = write(tmp_path / "a", [row("lib/a", 5), row("lib/b", 30)], run="a")
    later = write(tmp_path / "b", [row("lib/a", 5, unranked="widens the weights")], run="b")
    (use,) = tables(markdown_of(first, later))["Use"][0]
    assert use["Use"] == "lib/b (no rival)"


@pytest.mark.parametrize("fault", [{"unranked": "computed ahead"}, {"status": "wrong"}])
def test_a_models_sum_takes_no_cast_that_lost_its_time(tmp_path, fault):
    def cast(impl, time_us, k, **changes):
        case = {"m": 64, "k": k}
        return row(impl, time_us, suite="fp8-quant", op="fp8-quant", case=case, **changes)

    sides = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    rows = [row("lib/a", 100, case={"m": 64, "n": n, "k": k}) for n, k in sides]
    rows += [cast(*pair, k) for pair in (("lib/fair", 25), ("lib/cheat", 1)) for k in (4096, 14336)]
    later = [cast("lib/cheat", 1, k, **fault) for k in (4096, 14336)]
    found = tables(markdown_of(write(tmp_path / "a", rows, run="a"), write(tmp_path / "b", later)))
    # 32 blocks of four products, each with the fair cast.
    assert found["meta-llama/Llama-3.1-8B-Instruct, TP 1: fp8-gemm"][0][0]["lib/a"] == "16.0"
