import gzip
import shutil

import pytest

from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import load_results
from tests.support import PACKERS, pack_files
from tests.support.stored import row, write


@pytest.fixture
def rows_file(tmp_path):
    return write(tmp_path / "run", [row("a/x", 10), row("b/y", 20)]) / "rows.jsonl"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\n \n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: "".join(reversed(text.splitlines(keepends=True))).encode(),
        lambda text: text.replace('"kind"', '"added_later":1,"kind"').encode(),
    ],
)
def test_files_as_editors_save_them_read_the_same(rows_file, resave):
    clean = load_results([rows_file.parent])
    rows_file.write_bytes(resave(rows_file.read_text()))
    (rows_file.parent / "._rows.jsonl").write_bytes(b"\x00\x05\x16\x07\xff")
    assert load_results([rows_file.parent]) == clean


def test_a_cut_off_last_line_is_reported_and_its_cell_does_not_vanish(rows_file):
    rows_file.write_bytes(rows_file.read_bytes()[:-40])
    results = load_results([rows_file.parent])
    assert [item.cause for item in results.measurements] == [None, NOT_REACHED]
    assert results.warnings == ["rows.jsonl, line 2 is cut off and was skipped"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "line 1 has format 2, but this narrowbench reads up to 1"),
        ('"format":1,', "", "line 1 is not a narrowbench record"),
        ('"status":"ok"', '"status":"fine"', "line 1: measurement.status"),
        ("[5.0,10,100]", "[0]", "line 1: an ok row needs samples_us"),
        ("[5.0,10,100]", "[]", "line 1: an ok row needs samples_us"),
        ("[5.0,10,100]", "[1e999]", "line 1: an ok row needs samples_us"),
        ("[5.0,10,100]", "[NaN]", "line 1 is not one JSON record: NaN"),
        ('"status":"ok"', '"later": -Infinity,"status":"ok"', "not one JSON record: -Infinity"),
        ('"status":"ok"', '"later":["NaN", \tNaN],"status":"ok"', "not one JSON record: NaN"),
        ("[5.0,10,100]", "[" * 100_000, "line 1 is not one JSON record"),
        ('"kernel_error":0.00166', '"kernel_error":null', "an ok row needs kernel_error"),
        ('"residual_sketch":null', '"residual_sketch":"AAAA"', "line 1: residual_sketch"),
        ('"impl":"a/x"', '"impl":"c/z"', "line 1 is not in its run's plan"),
        ('"impl":"a/x"', '"impl":"b/y"', "line 2 contradicts .*line 1"),
        ('"run":"run"', '"run":"other"', "run.jsonl is missing"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_refused_with_its_line_and_cause(rows_file, old, new, message):
    rows_file.write_text(rows_file.read_text().replace(old, new, 1))
    with pytest.raises(ReportError, match=message):
        load_results([rows_file.parent])


def test_a_damaged_sketch_is_refused_even_where_sketches_are_dropped(rows_file, monkeypatch):
    monkeypatch.setattr("narrowbench.reports.results.load._ABRIDGED_FROM", 1)
    rows_file.write_text(rows_file.read_text().replace('sketch":null', 'sketch":"AAAA"', 1))
    with pytest.raises(ReportError, match="line 1: residual_sketch"):
        load_results([rows_file.parent], may_abridge=True)


def test_a_wrong_path_gets_a_hint(rows_file, tmp_path):
    for path, message in (
        (tmp_path / "absent", "does not exist"),
        (rows_file, "give its folder"),
        (tmp_path, "did you mean .*run"),
    ):
        with pytest.raises(ReportError, match=message):
            load_results([path])


def test_a_copy_of_a_folder_adds_nothing(rows_file, tmp_path):
    copy = shutil.copytree(rows_file.parent, tmp_path / "copy")
    assert load_results([rows_file.parent, copy]) == load_results([copy])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MOST_FILE_BYTES", 100, "is not a file of at most"),
        ("MOST_LINE_BYTES", 100, "run.jsonl, line 1 is longer than"),
        ("MOST_MEASUREMENTS", 1, "run.jsonl, line 1: a report holds at most 1 measurements"),
    ],
)
def test_results_past_a_limit_are_refused(rows_file, monkeypatch, limit, value, message):
    monkeypatch.setattr(f"narrowbench.reports.results.load.{limit}", value)
    with pytest.raises(ReportError, match=message):
        load_results([rows_file.parent])


def test_deep_nesting_is_refused_even_in_a_field_that_is_not_read(rows_file):
    deep = '"later":' + "[" * 300 + "]" * 300
    rows_file.write_text(rows_file.read_text().replace('"kind"', f'{deep},"kind"', 1))
    with pytest.raises(ReportError, match=r"line 1 .* nests deeper than 200 levels"):
        load_results([rows_file.parent])


@pytest.mark.parametrize("pattern", ["*.jsonl", "run.jsonl", "rows.jsonl"])
@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_files_read_the_same(rows_file, pattern, suffix):
    plain = load_results([rows_file.parent])
    pack_files(rows_file.parent, pattern, suffix)
    assert load_results([rows_file.parent]) == plain
    with pytest.raises(ReportError, match=r"did you mean .*run"):
        load_results([rows_file.parent.parent])


def test_a_file_that_is_kept_in_both_forms_counts_once(rows_file):
    plain = load_results([rows_file.parent])
    rows_file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(rows_file.read_bytes()))
    assert load_results([rows_file.parent]) == plain


@pytest.mark.parametrize(
    ("name", "kind"),
    [("run.jsonl.gz", "a gzip"), ("rows.jsonl.gz", "a gzip"), ("rows.jsonl.xz", "an xz")],
)
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda data: data[:-1], id="last byte lost"),
        pytest.param(lambda data: data[: len(data) // 2], id="half lost"),
        pytest.param(lambda data: data[:1], id="one byte left"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:40] + bytes(20) + data[60:], id="damaged"),
        pytest.param(lambda data: data[:-8] + bytes(4) + data[-4:], id="wrong checksum"),
        pytest.param(lambda data: b'{"kind": "run"}\n' * 9, id="only renamed"),
    ],
)
def test_a_damaged_packed_file_is_refused_by_name(rows_file, name, kind, spoil):
    file = rows_file.with_name(name)
    pack_files(rows_file.parent, suffix=file.suffix)
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ReportError, match=f"{name} is cut off or is not {kind} file"):
        load_results([rows_file.parent])
