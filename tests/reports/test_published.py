"""The published runs: real results, which every release must still read and render."""

import csv
import re
from collections import Counter, defaultdict

import jsonschema
import pytest
import torch

from narrowbench.harness.base.inputs import digest
from narrowbench.harness.operations import OPERATIONS
from narrowbench.matrix.catalog.evidence import published_proofs, read_evidence
from narrowbench.matrix.catalog.vendors import load_matrix
from narrowbench.matrix.commands.publish import (
    REPRODUCTION,
    publications,
    published_files,
    reproduction,
)
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.render import render
from narrowbench.reports.results.files import run_folders
from tests.reports import all_pages
from tests.support import ROOT, contenders, records, strict_json, text_of
from tests.support.stored import tables

PUBLISHED = ROOT / "reports/published"
FOLDERS = run_folders(PUBLISHED)
every_folder = pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda f: str(f.relative_to(PUBLISHED))
)


@pytest.mark.slow
@pytest.mark.parametrize("folder", publications(), ids=lambda f: str(f.relative_to(PUBLISHED)))
def test_each_report_is_what_the_code_gives(folder):
    """Images aside, since they change with matplotlib's version."""
    made = published_files(publications()[folder])
    stored = [
        file
        for name in ("report.*", "advice.*", "plots/*", "pages/*")
        for file in folder.glob(name)
    ]
    assert made.keys() == {str(file.relative_to(folder)) for file in stored}
    assert len(made["report.md"].splitlines()) < 200
    for name in (name for name in made if not name.endswith(".svg")):
        assert made[name].encode() == (folder / name).read_bytes()


@pytest.mark.slow
@every_folder
def test_each_record_fits_the_schema_and_names_no_path(folder):
    validator = jsonschema.Draft202012Validator(
        strict_json((ROOT / "reports/results.schema.json").read_text())
    )
    for kind in ("run", "process", "measurement"):
        for record in records(folder, kind):
            validator.validate(record)
    for file in (*folder.glob("*.json*"), *folder.glob("logs/*")):
        assert not re.search(r"/(home|root|tmp)/", text_of(file))


def test_all_fp8_kernels_were_right_on_the_same_bits():
    rows = [row for row in contenders(PUBLISHED / "h100") if row["op"] == "fp8-gemm"]
    by_case = defaultdict(list)
    for row in rows:
        if row["impl"] not in ("torch/emulated", "flashinfer/groupwise"):
            by_case[str(row["case"])].append(row)
    assert [len(rivals) for rivals in by_case.values()] == [9 * 3] * 15  # FlashInfer runs twice.
    for rivals in by_case.values():
        assert len({(row["status"], row["input_digest"]) for row in rivals}) == 1
        assert rivals[0]["status"] == "ok"
        assert all(row["calc_diff"] == pytest.approx(0.000684, rel=0.015) for row in rivals)


@pytest.mark.parametrize(
    ("folder", "op", "shape"),
    [
        ("h100", "fp8-gemm", (64, 7168, 2048)),
        ("h100", "fp8-linear", (64, 7168, 2048)),
        ("h100", "fp8-quant", (128, None, 2048)),
        ("h100", "nvfp4-quant", (128, None, 2048)),
        ("h100", "nvfp4-rht", (512, None, 8192)),
        ("h200", "nvfp4-w4a16-gemm", (1, 4096, 4096)),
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
    w4a4 = next(table for table in times if "vllm/marlin (nvfp4-w4a16-gemm)" in table[0])
    w4a16 = next(table for table in times if "vllm/marlin" in table[0])
    assert "torch/bf16 (yardstick)" in w4a4[0]
    assert {line["Winner"] for line in w4a4} == {"narrowbench/triton"}
    assert {line["Winner"] for line in w4a16} == {"vllm/marlin", "sglang/marlin"}


def test_the_h100s_summary_names_every_suite_and_the_shape_that_slows_sglang():
    text = (PUBLISHED / "h100/report.md").read_text()
    for suite in {row["suite"] for row in contenders(PUBLISHED / "h100")}:
        assert f"[{suite}](pages/{suite}.md)" in text
    assert "sglang/deepgemm takes 40.5 µs at 128x24576x1536, where vllm/deepgemm takes 16.9" in text
    assert "template arguments are 0u, 0u where the rival's are 24576u, 1536u" in text
    assert not re.search("narrowbench/|emulated", text.partition("## What the libraries could")[0])


def test_the_h200_reproduced_the_whole_matrix_of_the_h100():
    h100, h200 = (records(PUBLISHED / gpu, "measurement") for gpu in ("h100", "h200"))
    assert Counter(row["status"] for row in h100) == {"ok": 3 * 626, "unsupported": 3 * 830}
    assert Counter(row["status"] for row in h200) == {"ok": 626, "unsupported": 830}
    assert REPRODUCTION.read_text() == reproduction()
    assert reproduction().startswith("## Reproduced on another GPU model")


def test_no_adapter_is_said_to_have_run_without_a_published_row():
    proofs = published_proofs(PUBLISHED)
    for env in load_matrix().environments():
        known = read_evidence(env)
        assert known.run_on_hardware == proofs.get(known.lock_digest, {}), env.name


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_the_readme_quotes_the_published_table(gpu):
    report = (PUBLISHED / gpu.lower() / "pages/fp8-gemm.md").read_text()
    report = report.replace("blockscale@flashinfer-0.6.12", "blockscale")
    published = {line["Shape"]: line for line in tables(report, plain=False)["Time (µs)"][0]}
    (quoted,) = tables((ROOT / "README.md").read_text(), plain=False)["Results"]
    lines = [line for line in quoted if line.pop("GPU") == gpu]
    assert len(lines) == 3
    for line in lines:
        assert line.items() <= published[line["Shape"]].items()


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page.name, path, anchor)


@pytest.mark.parametrize("page", ["report.md", "pages/fp8-gemm.md"])
def test_kernels_that_passed_only_the_older_check_are_named_before_any_table(page):
    opening = (PUBLISHED / "h100" / page).read_text().partition("\n|")[0]
    assert "calls these wrong: vllm/cutlass (vllm 0.26.0), sglang/cutlass" in opening
    assert "flashinfer/blockscale (flashinfer 0.6.12)" in opening
    assert "calls these wrong" not in (PUBLISHED / "h100/pages/fp8-quant.md").read_text()
