"""`report --impl` and `--suite`."""

import csv
import io
import shlex
from dataclasses import replace

import pytest

from narrowbench.harness.records.results import Difference, Gpu, Process
from narrowbench.matrix import cli
from narrowbench.matrix.commands import dry_run
from narrowbench.reports.results.load import load_results
from tests.support import ON_STUB, ROOT, STUB, contenders
from tests.support.stored import rounds, row, tables, write

MINE = "mine/new"


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert cli.main(["report", *map(str, arguments)]) == status
        shown = capsys.readouterr()
        return shown.err if status else shown.out

    return run


def rows_of(text):
    return [line for own in tables(text).values() for table in own for line in table]


def commands_in(text):
    script = text.partition("```sh\n")[2].rpartition("\n```")[0].replace("\\\n", "")
    return [shlex.split(line)[1:] for line in script.splitlines()]


def process(name, card):
    return Process(
        run="run",
        process=name,
        env="env-1",
        runner="venv",
        image_id=None,
        lock_digest="1",
        gpu=Gpu(name="Test GPU", capability="9.0", card=card, driver="580.1"),
        python="3.12.0",
        cuda="13.0",
        nvcc=None,
        packages={"lib": "1.2"},
        lock_differences=[],
    )


def test_each_shape_has_its_own_best_right_rival_with_an_interval(tmp_path, report):
    rows = [
        *rounds(MINE, [9.9, 10, 10.1], kernel_error=0.002),
        *rounds("a/x", [19.9, 20, 20.1]),
        *rounds("b/x", [30, 30, 30]),
        *rounds(MINE, [39, 40, 41], m=128),
        *rounds("a/x", [90, 90, 90], m=128),
        *rounds("b/x", [38, 39, 42], m=128),
        # All of these are faster, and none may be the rival.
        row("c/wrong", 1, status="wrong", reason="no"),
        row("c/unranked", 1, unranked="widens the weights"),
        row("c/inputs", 1, input_digest="other"),
        row("c/revision", 1, op_revision=2),
        row("c/timer", 1, timer="graph"),
        row("c/yardstick", 1, role="yardstick"),
        row("narrowbench/triton", 1),
        row("torch/emulated", 1),
        row("mine/old", 1),
    ]
    folder = write(tmp_path / "a", rows, [process("p", "card")])
    text = report(folder, "--impl", MINE, "--impl=mine/old")

    first, second, _ = (list(line.values()) for line in rows_of(text))
    assert first[:4] + first[5:] == ["64x4096x4096", "10.0", "a/x", "20.0", "0.00200", "0.00166"]
    assert first[4] == "2.00x (1.96 to 2.04)"
    assert (second[2], second[4][:5]) == ("b/x", "0.97x")
    assert "faster on 1, inconclusive on 1; geometric mean 1.40x." in text
    assert "In 1 case, a rival that ran on other inputs is not compared." in text
    assert "Test GPU, driver 580.1: timer trace, cache cold, power burst, 3 rounds." in text
    assert "without launch cost, with L2 emptied and after a rest." in text
    assert "env-1 ran with lib 1.2, CUDA 13.0." in text
    chosen = rows_of(report(folder, "--impl", MINE, "--baseline=narrowbench/triton"))
    assert [line["Best rival"] for line in chosen] == ["narrowbench/triton", "none"]


def test_a_wrong_kernel_shows_its_reason_as_text_and_no_time(tmp_path, report):
    reason = "row 1 | <b>column</b> 0 is *nan*\n# again"
    rows = [
        row(MINE, 7.77, round=1),
        row(MINE, 7.77, round=2, status="wrong", reason=reason),
        row(MINE, 10, m=128),
        row(MINE, 7.77, m=256, unranked="widens the weights"),
        *(row(MINE, None, m, status="unsupported", reason="needs more rows") for m in (1, 2)),
        *(row("a/x", 20, m) for m in (1, 2, 64, 128, 256)),
    ]
    text = report(write(tmp_path / "a", rows), "--impl", MINE)

    assert [(line["µs"], line["Speedup"]) for line in rows_of(text)] == [
        ("wrong", "-"),
        ("10.0", "2.00x"),
        ("not ranked", "-"),
    ]
    assert "\nWrong on 1 of 5 cases.\n" in text
    assert (
        r"Wrong at 64x4096x4096: row 1 \| &lt;b&gt;column&lt;/b&gt; 0 is \*nan\* \# again" in text
    )
    assert "Unsupported at 1x4096x4096 and 1 more: needs more rows" in text
    assert "One round gives no interval" in text
    assert "7.77" not in text


def test_a_rival_from_another_run_or_card_is_marked_and_gets_no_interval(tmp_path, report):
    def timed(impl, time_us, m, name="p"):
        return rounds(impl, [time_us] * 2, m, process=name)

    earlier = [*timed("a/x", 5, 1), *timed("a/x", 15, 2), *timed(MINE, 99, 1)]
    now = [*timed("a/x", 20, 1), *timed("a/x", 30, 3, "q")]
    now += [item for m in (1, 2, 3) for item in timed(MINE, 10, m)]
    write(tmp_path / "old", earlier, run="old", started="2025-01-01T00:00:00+00:00")
    write(tmp_path / "new", now, [process("p", "one"), process("q", "two")])
    found = tables(report(tmp_path / "new", tmp_path / "old", "--impl", MINE))

    assert list(found) == [f"{MINE}: fp8-gemm on Test GPU, run {run}" for run in ("old", "run")]
    assert [(line["Best rival"], line["Speedup"]) for line in list(found.values())[1][0]] == [
        ("a/x", "2.00x (1.99 to 2.01)"),
        ("a/x†", "1.50x"),
        ("a/x†", "3.00x"),
    ]


def test_an_own_build_is_set_against_the_pin(tmp_path, report):
    rows = [row("a/x", 10, env="env-1+mine"), row("a/x", 20)]
    text = report(write(tmp_path / "a", rows), "--impl=a/x@env+mine")
    assert [(x["µs"], x["Best rival"]) for x in rows_of(text)] == [("10.0", "a/x@env-1")]
    assert "env-1+mine=PATH" in commands_in(text)[0]


@pytest.mark.parametrize(("locked", "is_asked_for"), [("1.3", True), (None, False)])
def test_the_command_asks_for_an_interpreter_that_was_not_the_locks(
    tmp_path, report, locked, is_asked_for
):
    differences = [Difference(package="lib", locked=locked, installed="1.2")]
    worker = replace(process("p", "card"), runner="existing", lock_differences=differences)
    text = report(write(tmp_path / "a", [row("a/x", 10), row("b/y", 20)], [worker]), "--impl=a/x")
    assert ("env-1=PATH" in commands_in(text)[0]) is is_asked_for
    assert ("Each PATH is a Python" in text) is is_asked_for


def test_a_long_table_is_folded_under_its_verdict(tmp_path, report):
    rows = [row(impl, 10, m) for m in range(1, 41) for impl in (MINE, "a/x")]
    text = report(write(tmp_path / "a", rows), "--impl", MINE)
    assert text.index("40 of 40 cases") < text.index("<details>")
    assert len(tables(text)["All 40 cases"][0]) == 40


@pytest.mark.slow
def test_the_command_repeats_a_cpu_run_of_a_folder_and_names_no_home(tmp_path, monkeypatch, report):
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "it's $HOME `here`"
    run = ["run", "torch", "--suite=fp8-quant", "--shape=1x128", "--shape=2x256", "--rounds=2"]
    run += ["--set=dtype=bf16,fp16", f"--kernel={ROOT}/examples/triton_kernel", f"--out={out}"]
    assert cli.main([*run, "--impl=mine/*", "--impl=torch/*", *ON_STUB]) == 0
    text = report(out, "--impl=mine/*")
    assert text.startswith("### mine/triton: fp8-quant on the CPU\n\nCPU run: ")
    assert str(tmp_path) not in text

    measure, show = commands_in(text)
    assert cli.main([word.replace("=PATH", f"={STUB}") for word in measure]) == 0
    before, after = (
        sorted(str([x[name] for name in ("impl", "case", "round")]) for x in contenders(folder))
        for folder in (out, tmp_path / "repeat-1")
    )
    assert before == after
    assert [line["Shape"] for line in rows_of(report(*show[1:]))] == [
        f"{shape} dtype={dtype}" for dtype in ("bf16", "fp16") for shape in ("1x128", "2x256")
    ]


@pytest.mark.parametrize(("name", "impl"), [("h200", "torch/*"), ("h100/main", "vllm/*")])
def test_the_commands_plan_every_case_of_a_published_table(report, monkeypatch, name, impl):
    folder, planned = ROOT / "reports/published" / name, set()
    monkeypatch.setattr(
        dry_run, "preview", lambda order, *_: planned.update(c.key for c in order.plan)
    )
    for command in commands_in(report(folder, "--impl", impl))[:-1]:
        assert cli.main([*command, "--dry-run"]) == 0
    rows = load_results([folder]).measurements
    own = {x.key for x in rows if x.role == "contender" and x.impl.startswith(impl[:-1])}
    assert own
    assert {key for key in own if key[-1] == 1} <= planned


def test_other_formats_and_a_suite_alone_only_narrow_the_report(tmp_path, report):
    copy = {"suite": "ceilings", "op": "copy", "case": {"m": 8, "k": 8}, "role": "ceiling"}
    rows = [row("torch/copy", 1, **copy), row(MINE, 10), row("a/x", 20)]
    folder = write(tmp_path / "a", [*rows, replace(row("b/x", 5), suite="other")])

    def impls(*options):
        text = report(folder, "--format=csv", *options)
        return [line["impl"] for line in csv.DictReader(io.StringIO(text))]

    assert impls("--impl=mine/*", "--impl=b/*") == ["torch/copy", MINE, "b/x"]
    assert impls("--suite=fp8-gemm") == ["torch/copy", MINE, "a/x"]
    whole = report(folder, "--suite=fp8-gemm")
    assert ("a/x" in whole, "b/x" in whole, "To repeat" in whole) == (True, False, False)

    (folder / "report.md").write_text("the whole report")
    report(folder, "--impl", MINE, "--format=md", "--format=csv", "--baseline=a/x", "--out", folder)
    assert (folder / "pull-request.md").read_text() == report(
        folder, "--impl", MINE, "--baseline=a/x"
    )
    assert (folder / "report.md").read_text() == "the whole report"
    assert "a/x" not in (folder / "report.csv").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--impl=mien/*"], "--impl 'mien/*' matches none of a/x, mine/new"),
        (["--impl=mien/*", "--format=csv"], "matches none of"),
        (["--impl=a/x@vllm"], "matches none of a/x@env-1"),
        (["--suite=moe"], "--suite 'moe' is not in the results: fp8-gemm"),
        (["--impl=a/x", "--baseline=b/x"], "--baseline 'b/x' matches none"),
        (["--impl=a/x", "--models=all"], "leave out --models"),
        (["--impl=a/x", "--format=md", "--format=csv"], "several formats need --out"),
    ],
)
def test_a_mistake_is_named(tmp_path, report, options, message):
    folder = write(tmp_path / "a", [row(MINE, 10), row("a/x", 20)])
    assert message in report(folder, *options, status=2)
