"""An operation with five axes is added by the files in toy_operation/, with no other code."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.reports import all_pages
from tests.support import ON_CPU, ON_STUB, contenders, copy_checkout, edit, narrowbench, records
from tests.support.stored import tables

TOY = Path(__file__).with_name("toy_operation")
PLACES = {
    "description.py": "harness/records/operations/energy.py",
    "builder.py": "harness/operations/energy.py",
    "adapters.py": "harness/adapters/torch/energy.py",
    "suite.toml": "matrix/suites/energy.toml",
}
AXES = ["frames", "batch", "heads", "windows", "window_size"]
SHAPES = [f"frames={frames},batch=3,heads=5,windows=16,window_size=8" for frames in (2, 4)]
RUN = ["run", "torch", "--suite=energy"]
RIGHT = {"toy/squares", "toy/norm"}
pytestmark = pytest.mark.xdist_group("toy")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("new operation")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = copy_checkout(tmp_path_factory.mktemp("checkout"))
    for name, place in PLACES.items():
        shutil.copy(TOY / name, root / place)
    matrix = root / "matrix/vendors/torch.toml"
    edit(matrix, 'implementations = ["torch/', 'implementations = ["toy/*", "torch/')
    matrix.write_text(matrix.read_text() + (TOY / "implementations.toml").read_text())
    return root


@pytest.fixture(scope="module")
def out(root):
    variables = os.environ | {"NARROWBENCH_CACHE": str(root / "cache")}
    result = narrowbench(*RUN, *ON_CPU, "--out", root / "out", root=root, env=variables)
    assert result.returncode == 1, result.stderr
    assert "toy/squares" in result.stdout, result.stderr
    return root / "out"


def test_right_kernels_pass_and_wrong_ones_are_caught(out):
    rows = contenders(out)
    assert [(row["impl"], row["status"]) for row in rows] == 2 * [
        ("toy/squares", "ok"),
        ("toy/norm", "ok"),
        ("toy/drops-a-sample", "wrong"),
        ("toy/cached", "wrong"),
    ]
    assert rows[2]["cause"]["code"] == "over-limit"
    assert rows[3]["cause"]["fields"]["step"] == "fresh-before"


def test_it_is_tabled_and_plotted(out):
    report = all_pages(out)
    (times,) = tables(report, plain=False)["Time (µs)"]
    assert [line["Shape"] for line in times] == SHAPES
    assert {name for line in times for name in line["Winner"].split(" = ")} <= RIGHT
    assert "plots/1-energy-speed.svg" in report
    plot = (out / "plots/1-energy-speed.svg").read_text()
    assert all(text in plot for text in ("FRAMES", *RIGHT))
    assert "toy/cached" not in plot
    assert SHAPES[0] in (out / "report.html").read_text()


def test_each_export_has_every_axis(root, out):
    sizes = [[2, 3, 5, 16, 8], [4, 3, 5, 16, 8]]
    table = csv.DictReader((out / "report.csv").read_text().splitlines())
    for rows in (table, json.loads((out / "report.json").read_text())["rows"]):
        own = [row for row in rows if row["impl"] == "toy/squares"]
        assert [[int(row[axis]) for axis in AXES] for row in own] == sizes
        assert not any(row[axis] for row in own for axis in "mnk")
        flops = float(own[0]["tflops"]) * float(own[0]["time_us"]) * 1e6
        assert flops == pytest.approx(2 * 2 * 3 * 5 * 16 * 8, rel=0.01)
    best = json.loads(narrowbench("report", out, "--format=best", root=root).stdout)
    assert [[choice[axis] for axis in AXES] for choice in best] == sizes
    assert {choice["best"]["impl"] for choice in best} <= RIGHT


def test_it_is_compared(root, out, tmp_path):
    later = shutil.copytree(out, tmp_path / "later")
    right = '"toy/norm"', '"status":"ok"'
    lines = (later / "torch-2.16.0.jsonl").read_text().splitlines(keepends=True)
    spoiled = next(line for line in lines if all(text in line for text in right))
    edit(later / "torch-2.16.0.jsonl", spoiled, spoiled.replace(right[1], '"status":"wrong"'))
    result = narrowbench("compare", out, later, "--format=json", root=root)

    cells = json.loads(result.stdout)["cells"]
    assert result.returncode == 1
    assert [(c["impl"], c["case"]) for c in cells if c["verdict"] == "no longer ok"] == [
        ("toy/norm", f"{SHAPES[0]} gain=1")
    ]


def test_a_release_without_the_operation_still_reports_its_results(out):
    result = narrowbench("report", out)
    assert result.returncode == 0, result.stderr
    assert "toy/squares" in result.stdout


def test_shapes_come_from_an_option_and_from_a_file_with_a_column_for_each_axis(root, tmp_path):
    table = "Window-Size;m;k;frames;batch;heads;windows\n4;;;1;2;3;5\n"
    (tmp_path / "shapes.csv").write_text(table)
    options = ["--shape=heads=1, window_size=2, batch=3, windows=4, frames=5", "--set=gain=2,3"]
    options += ["--shapes", tmp_path / "shapes.csv", "--impl=toy/squares", *ON_STUB]
    result = narrowbench(*RUN, *options, "--out", tmp_path / "out", root=root)

    assert result.returncode == 0, result.stderr
    plan = records(tmp_path / "out", "run")[0]["plan"]
    assert sorted(
        [cell["case"][name] for name in (*AXES, "gain")] for cell in plan if cell["op"] == "energy"
    ) == [[1, 2, 3, 5, 4, 2], [1, 2, 3, 5, 4, 3], [5, 3, 1, 4, 2, 2], [5, 3, 1, 4, 2, 3]]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--shape=8x128", "takes frames=FRAMES,batch=BATCH,heads=HEADS,windows=WINDOWS,window_"),
        ("--shapes=short.json", "short.json, entry 1 has no heads"),
        ("--shapes=mixed.json", "gives frames, m, which no operation has together"),
    ],
)
def test_a_shape_without_its_axes_is_refused(root, tmp_path, option, message):
    (tmp_path / "short.json").write_text('[{"frames": 1, "batch": 2}]')
    (tmp_path / "mixed.json").write_text('[{"frames": 1, "m": 2}]')
    result = narrowbench(*RUN, option, root=root, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
