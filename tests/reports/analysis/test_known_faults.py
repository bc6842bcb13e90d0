"""How a report words a wrong result."""

from narrowbench.reports.tables.known_faults import SCRIPT_FOLDER, SCRIPTS
from tests.support import ROOT
from tests.support.stored import markdown_of, row, write

DOUBT = "This adapter is not yet proven on hardware, so the fault may be narrowbench's."
SCRIPT = "examples/vendor_faults/strided_rows.py shows it without narrowbench."


def wrong(**changes):
    fault = {"library": "vllm 0.26.0", "probe": "strided-rows", "status": "wrong"}
    reason = f"row 1 is nan. {DOUBT} To replay: a command"
    return row("vllm/cutlass", None, reason=reason, **fault | changes)


def test_a_script_ends_the_doubt_only_for_its_release_and_probe(tmp_path):
    text = markdown_of(write(tmp_path / "same", [wrong()]))
    assert f"row 1 is nan. {SCRIPT} To replay: a command" in text
    assert DOUBT not in text
    for name, value in (("library", "vllm 0.27.0"), ("probe", "long-sums")):
        text = markdown_of(write(tmp_path / name, [wrong(**{name: value})]))
        assert (DOUBT in text, SCRIPT in text) == (True, False)


def test_each_script_exists_and_is_in_the_manual():
    manual = (ROOT / "docs/check.md").read_text()
    for script in SCRIPTS.values():
        assert (ROOT / SCRIPT_FOLDER / script).is_file()
        assert script in manual


def test_an_alarm_names_the_operation_and_the_formats_that_were_wrong(tmp_path):
    def w8a8(format):
        case = {"m": 64, "n": 4096, "k": 4096, "format": format}
        return {"suite": "w8a8-gemm", "op": "w8a8-gemm", "case": case}

    rows = [wrong(), wrong(**w8a8("int8-channel")), row("vllm/cutlass", 9, **w8a8("fp8-tensor"))]
    text = markdown_of(write(tmp_path / "run", rows))
    assert "wrong results in 1 of its fp8-gemm cases, which" in text
    assert "wrong results in 1 of its w8a8-gemm cases (int8-channel), which" in text
