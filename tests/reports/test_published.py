"""The published runs: real results, which every release must still read and render."""

import csv
import itertools
import math
import re
import statistics
from collections import Counter, defaultdict

import jsonschema_rs
import pytest
import torch

from narrowbench.harness.base.inputs import digest
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.matrix.catalog.environments.evidence import proofs_in, read_evidence
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.commands.publish import publications, published_files
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.analysis.attention_sums import attention_sums
from narrowbench.reports.compare import compare
from narrowbench.reports.compare.sides import open_side
from narrowbench.reports.compare.verdicts import WORSE
from narrowbench.reports.output.render import render
from narrowbench.reports.plots.styles import style_of
from narrowbench.reports.results.files import run_folders
from narrowbench.reports.results.load import load_results
from tests.reports import all_pages
from tests.support import ROOT, records, strict_json, text_of
from tests.support.stored import tables

PUBLISHED = ROOT / "reports/published"
FOLDERS = run_folders(PUBLISHED)
GPUS = ("h100", "h200")
every_folder = pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda f: str(f.relative_to(PUBLISHED))
)


@pytest.mark.slow
@pytest.mark.parametrize("folder", publications(), ids=lambda f: str(f.relative_to(PUBLISHED)))
def test_each_report_is_what_the_code_gives(folder):
    """Images aside, since they change with matplotlib's version."""
    made = published_files(folder)
    stored = [
        file
        for name in ("report.*", "advice.*", "plots/*", "pages/*")
        for file in folder.glob(name)
    ]
    assert made.keys() == {str(file.relative_to(folder)) for file in stored}
    findings = made.get("advice.md") or made["report.md"].rpartition("## What to use")[2]
    assert len(findings.splitlines()) < 200
    for name in (name for name in made if not name.endswith(".svg")):
        assert made[name].encode() == (folder / name).read_bytes()


@pytest.mark.slow
@every_folder
def test_each_record_fits_the_schema_and_names_no_path(folder):
    validator = jsonschema_rs.Draft202012Validator(
        strict_json((ROOT / "reports/results.schema.json").read_text())
    )
    for kind in ("run", "process", "measurement"):
        for record in records(folder, kind):
            validator.validate(record)
    for file in (*folder.glob("*.json*"), *folder.glob("logs/*")):
        assert not re.search(r"/(home|root|tmp)/", text_of(file))


def test_the_right_fp8_kernels_agree_on_the_same_bits():
    by_case = defaultdict(list)
    for row in records(PUBLISHED / "h100/fp8", "measurement", op="fp8-gemm", status="ok"):
        # The shapes of vLLM's own benchmark, which gives the figure below.
        if row["case"]["m"] >= 64 and row["impl"] != "torch/emulated":
            by_case[str(row["case"])].append(row)
    assert [len(rivals) for rivals in by_case.values()] == [10 * 3] * 15  # Four run in two pins.
    for rivals in by_case.values():
        assert len({row["input_digest"] for row in rivals}) == 1
        assert all(row["calc_diff"] == pytest.approx(0.000684, rel=0.015) for row in rivals)


@pytest.mark.parametrize(
    ("folder", "op", "shape"),
    [
        ("h100/fp8", "fp8-gemm", (64, 7168, 2048)),
        ("h100/fp8", "fp8-linear", (64, 7168, 2048)),
        ("h100/fp8", "fp8-quant", (128, None, 2048)),
        ("h200/main", "nvfp4-quant", (128, None, 2048)),
        ("h100/main", "w8a8-gemm", (1, 6144, 4096)),
        ("h100/main", "int4-gemm", (1, 6144, 4096)),
        ("h100/main", "silu-quant", (128, None, 2048)),
        ("h100/main", "rms-norm-quant", (128, None, 2048)),
        ("h200/rht", "nvfp4-rht", (8192, None, 2560)),
        ("h200/main", "nvfp4-w4a16-gemm", (1, 4096, 4096)),
    ],
)
@pytest.mark.slow
def test_this_cpu_builds_the_bits_that_the_gpu_did(folder, op, shape):
    row = next(
        row
        for row in records(PUBLISHED / folder, "measurement", op=op, status="ok")
        if tuple(map(row["case"].get, "mnk")) == shape
    )
    problem = OPERATIONS[op].build(row["case"], torch.device("cpu"))
    assert (digest(*problem.operands), problem.bytes_moved) == (
        row["input_digest"],
        row["bytes_moved"],
    )


def test_the_empty_flashinfer_kernel_is_wrong_and_never_ranked():
    folder = PUBLISHED / "h100/gate-lifted"
    rows = list(csv.DictReader(render(open_report([folder], []), "csv").splitlines()))
    rows = [row for row in rows if row["impl"] == "flashinfer/cuda"]
    assert [(row["status"], row["time_us"]) for row in rows] == [("wrong", "")] * 4
    assert all("the fault may be narrowbench's" in row["reason"] for row in rows)
    (times,) = tables(all_pages(folder), plain=False)["Time (µs)"]
    assert {line["Winner"] for line in times} == {"-"}


def test_marlin_stands_beside_w4a4_but_wins_only_among_its_own():
    times = tables((PUBLISHED / "h200/pages/nvfp4-gemm.md").read_text(), plain=False)["Time (µs)"]
    # In BF16 it is wrong, so these are the FP16 tables.
    w4a4 = [table for table in times if "sglang/marlin (nvfp4-w4a16-gemm)" in table[0]][-1]
    w4a16 = [table for table in times if "sglang/marlin" in table[0]][-1]
    assert "torch/bf16 (yardstick)" in w4a4[0]
    assert {line["Winner"] for line in w4a4} == {"-"}  # Only our own kernel ran.
    assert {line["Winner"] for line in w4a16} == {"sglang/marlin"}


@pytest.mark.parametrize(
    ("gpu", "extra", "failures", "suite_count"),
    [("h100", {4: 167, 5: 65, 6: 27}, set(), 10), ("h200", {4: 114, 5: 42, 6: 31}, {"wrong"}, 11)],
)
def test_a_gpus_runs_are_of_the_default_pins_on_one_card(gpu, extra, failures, suite_count):
    results, matrix = load_results([PUBLISHED / gpu]), load_matrix()
    defaults = {env.name: read_lock(env).digest for env in matrix.environments() if env.is_default}
    assert {(item.env, item.lock_digest) for item in results.processes} <= defaults.items()
    assert len({item.gpu.card for item in results.processes}) == 1
    rounds = Counter(row.round for row in results.measurements)
    assert rounds == dict.fromkeys((1, 2, 3), rounds[1]) | extra
    assert {row.status for row in results.measurements} == {"ok", "unsupported"} | failures
    text = (PUBLISHED / gpu / "report.md").read_text()
    assert len(suites := {row.suite for row in results.measurements} - {"ceilings"}) == suite_count
    assert all(f"[{suite}](pages/{suite}.md)" in text for suite in suites)
    assert not re.search("narrowbench/|emulated", text.partition("## What the libraries could")[0])


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.slow
def test_rivals_differ_in_colour(gpu):
    for section in open_report([PUBLISHED / gpu], []).sections:
        impls = {section.impls[n] for n in section.choices if section.times[n].count()}
        assert len({style_of(impl).colour for impl in impls}) == len(impls), section.name


def test_a_caveat_explains_each_wrong_result():
    rows = load_results([PUBLISHED / name for name in (*GPUS, "h100/fp8")]).measurements
    assert {bool(row.caveats) for row in rows if row.status == "wrong"} == {True}


def test_the_upgrade_report_names_the_shape_that_slowed_sglang_and_its_spills():
    text = (PUBLISHED / "h100/fp8/report.md").read_text()
    (line,) = re.findall(
        "sglang/deepgemm@sglang-0.5.15.post1 takes 40.0 µs at 128x24576x1536.*", text
    )
    assert "template arguments are 0u, 0u where the rival's are 24576u, 1536u" in line
    assert "440 bytes of spills" in line
    for upgrade in ("sglang-0.5.15.post1 to sglang-0.5.23", "vllm-0.26.0 to vllm-0.36.0"):
        assert f"- {upgrade}: " in text


def test_the_h100_had_the_h200s_inputs_and_has_a_time_for_each_cell_that_was_wrong_there():
    cells = compare(*(open_side(str(PUBLISHED / gpu)) for gpu in ("h200", "h100")), 0.05).cells
    assert Counter((cell.old["status"], cell.new["status"]) for cell in cells) == {
        ("ok", "ok"): 463,
        ("wrong", "ok"): 106,
        ("unsupported", "ok"): 105,
        ("unsupported", "unsupported"): 911,
    }
    assert sum(cell.shares_inputs for cell in cells) == 463
    assert not any(cell.verdict in WORSE or cell.lost_inputs for cell in cells)


def test_the_h100_has_times_for_vllms_marlin_and_sglangs_w8a8():
    rows = load_results([PUBLISHED / "h100"]).measurements
    timed = {(row.op, row.impl) for row in rows if row.status == "ok"}
    marlin = {(op, "vllm/marlin") for op in ("int4-gemm", "nvfp4-w4a16-gemm", "moe")}
    assert {*marlin, ("w8a8-gemm", "sglang/cutlass")} <= timed


def test_no_adapter_is_said_to_have_run_without_a_published_row():
    results = load_results(FOLDERS)
    proofs, faults = proofs_in(results, "ok"), proofs_in(results, "wrong")
    for env in load_matrix().environments():
        known = read_evidence(env)
        assert known.run_on_hardware == proofs.get(known.lock_digest, {}), env.name
        assert known.wrong_on_hardware == faults.get(known.lock_digest, {}), env.name


def test_a_kernel_that_was_only_wrong_has_run_unless_its_gate_was_lifted():
    known = {env.name: read_evidence(env) for env in load_matrix().environments()}
    assert known["vllm-0.26.0"].describe("fp8-gemm", "vllm/cutlass") == (
        "run, and never right, on compute capability 9.0; Blackwell: not yet run on hardware"
    )
    assert "never right" not in known["sglang-0.5.23"].describe("moe", "sglang/marlin")
    assert known["sglang-0.5.15.post1"].describe("nvfp4-quant", "flashinfer/cuda") == (
        "contract checked; not yet run on hardware"
    )


def test_the_readme_opens_with_rows_and_columns_of_the_published_summary():
    summary = (PUBLISHED / "h100/report.md").read_text()
    (times,) = tables(summary, plain=False)["moe: time in µs"]
    qwen = {x["M"]: x for x in times if (x["Variant"], x["N"]) == ("fp8-block", "768")}
    (quoted,) = tables((ROOT / "README.md").read_text(), plain=False)["narrowbench"]
    assert len(quoted) == 3
    assert all(line.items() <= qwen[line["M"]].items() for line in quoted)


def test_the_manual_quotes_the_published_gemms():
    report = (PUBLISHED / "h100/pages/fp8-gemm.md").read_text()
    published = {line["Shape"]: line for line in tables(report, plain=False)["Time (µs)"][0]}
    (quoted,) = tables((ROOT / "docs/published.md").read_text(), plain=False)["Kernels"]
    assert len(quoted) == 3
    assert all(line.items() <= published[line["Shape"]].items() for line in quoted)


def cache_rows(run):
    rows = csv.DictReader(render(open_report([PUBLISHED / "h200" / run], []), "csv").splitlines())
    return [row for row in rows if (row["op"], row["status"]) == ("attention", "ok")]


@pytest.mark.slow
def test_the_manual_quotes_each_cache_formats_time_and_error():
    def error(rows):
        each = [math.hypot(float(x["format_error"] or 0), float(x["kernel_error"])) for x in rows]
        return f"{100 * statistics.mean(each):.2g}" if each else "-"

    gaussian, real = cache_rows("cache-formats"), cache_rows("real-attention")
    (quoted,) = tables((ROOT / "docs/published.md").read_text(), plain=False)["KV cache formats"]
    assert len(quoted) == 13
    for name, engine, size, *figures in (list(line.values()) for line in quoted):
        decode, prefill, last = (
            [
                row
                for row in rows
                if row["vendor"] == engine.lower() and row["case"].startswith(step)
                if row["case"].endswith(f"kv_format={name.strip('`')}")
            ]
            for rows, step in (
                (gaussian, "m=16,q=1,context=8192,"),
                (gaussian, "m=1,q=8192,"),
                (real, "m=1,q=1,"),
            )
        )
        times = [f"{float(row['time_us']):.0f}" for row in (*decode, *prefill)]
        assert figures == [*times, error(decode), error(last)], name
        assert int(size) == KV_FORMATS[name.strip("`")].token_bytes(8, 128)


@pytest.mark.slow
def test_attention_is_published_for_four_models_and_only_a_known_fault_is_wrong():
    report = open_report([PUBLISHED / "h200/attention"], [])
    assert (
        len([model for model in report.models if any(attention_sums(model, report.sections))]) == 4
    )
    rows = report.results.measurements
    failed = [row for row in rows if row.status not in ("ok", "unsupported")]
    assert {(row.impl, row.cause.is_known_fault) for row in failed} == {("sglang/triton", True)}
    assert Counter(row.round for row in rows) == dict.fromkeys((1, 2, 3), len(rows) // 3)


def test_awq_and_gptq_have_checked_rows_in_both_engines():
    rows = records(PUBLISHED / "h200/int4-schemes", "measurement", status="ok", role="contender")
    found = {(row["impl"].partition("/")[0], row["op"], row["case"]["scheme"]) for row in rows}
    assert found == {*itertools.product(("vllm", "sglang"), ("int4-gemm", "moe"), ("awq", "gptq"))}
