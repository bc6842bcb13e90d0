import itertools
import re
import subprocess
import sys
from xml.etree import ElementTree

from matplotlib.colors import to_rgb

from narrowbench.matrix import cli
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.plots import points
from narrowbench.reports.plots.styles import COLOURS, INK, style_of
from tests.reports.analysis.test_findings import bf16
from tests.reports.output.test_reports import BF16, COPY, FP8, HOSTILE
from tests.support import ROOT
from tests.support.stored import row, write


def test_plots_are_linked_keep_text_as_text_and_give_a_kernel_one_colour(tmp_path):
    name = "_a/$\\frac{$ <b>\x07 核"
    rows = [row(impl, t * m, m) for impl, t in (("b/y", 9), (name, 5)) for m in (1, 8, 64, 512)]
    for impl, k in itertools.product((name, "c/z"), (128, 256)):
        rows.append(row(impl, 3, op="fp8-quant", suite="fp8-quant", case={"m": 1, "k": k}, flops=0))
    folder = write(tmp_path, [*rows, COPY, BF16, FP8], gpu=HOSTILE)
    assert cli.main(["report", str(folder), "--out", str(folder)]) == 0

    pages = [folder / f"pages/{suite}.md" for suite in ("fp8-gemm", "fp8-quant")]
    linked = re.findall(r"!\[.*\]\((.*)\)", "".join(page.read_text() for page in pages))
    assert [link.rpartition("-")[2] for link in linked] == [
        f"{kind}.svg" for kind in ("winners", "speed", "roofline", "speed")
    ]
    colours = [style_of(impl).colour for impl in ("b/y", name.replace("\x07", "\\x07"), "c/z")]
    assert len(set(colours)) == 3
    for link in linked:
        svg = (folder / "pages" / link).read_text()
        assert "_a/$\\frac{$ <b>\\x07 核" in "".join(ElementTree.fromstring(svg).itertext())
        has_rival = "gemm" in link and "winners" not in link
        assert [colour in svg for colour in colours] == [has_rival, True, "quant" in link]
    assert "(plots/1-fp8-gemm-winners.svg)" in (folder / "report.md").read_text()


def test_the_map_and_the_curves_hold_the_measured_figures(tmp_path):
    times = {"a/x": (10, 40), "a/default": (20, 20), "narrowbench/x": (5, 5), "a/emulated": (1, 1)}
    rows = [
        row(impl, t, m) for impl, own in times.items() for m, t in zip((1, 64), own, strict=True)
    ]
    (section,) = open_report([write(tmp_path, [*rows, bf16(40, 1), bf16(10, 64)])], []).sections

    (by_size,) = points.winner_map(section).values()
    assert [(m, won.name, won.lead, won.loses_to) for m, won in by_size.items()] == [
        (1, "a/x", 2, None),
        (64, "a/default", 2, "BF16"),
    ]
    assert points.default_of(section, ["a/x"]) == "a/x"
    speeds = points.speeds(section, points.default_of(section, []))
    assert {curve.name: curve.values for curve in speeds.curves} == {
        "a/default": {1: [1], 64: [1]},
        "BF16": {1: [0.5], 64: [2]},
        "a/x": {1: [2], 64: [0.5]},
        "narrowbench/x (ours)": {1: [4], 64: [4]},
    }


def test_a_small_report_loads_neither_matplotlib_nor_scipy(tmp_path):
    write(tmp_path, [row("a/x", 1), row("b/y", 2), bf16(3, 64), COPY, BF16, FP8])
    program = (
        "import sys, pathlib; from narrowbench.matrix.commands.run import write_report; "
        "write_report(pathlib.Path(sys.argv[1]), []); "
        "print({'matplotlib', 'scipy'} & sys.modules.keys())"
    )
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT, text=True)
    assert (said, (tmp_path / "plots").exists()) == ("set()\n", False)


def test_no_two_rivals_look_the_same():
    for op, names in load_matrix().implementations.items():
        assert len(set(map(style_of, names))) == len(names), op


def luminance(colour):
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in to_rgb(colour)]
    return 0.05 + sum(
        c * weight for c, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True)
    )


def test_every_colour_shows_on_both_themes():
    for colour, theme in itertools.product([*COLOURS, INK], ("#ffffff", "#0d1117")):
        darker, lighter = sorted(map(luminance, (colour, theme)))
        assert lighter / darker > (4 if colour == INK else 2.7), colour
