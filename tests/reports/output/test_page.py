"""The HTML report, in a real Chromium with no network."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from narrowbench.harness.records.results import Activity
from narrowbench.matrix import cli
from tests.reports.analysis.test_findings import MODEL, on_weight
from tests.support.stored import rounds, row, write

BROWSER = os.environ.get("NARROWBENCH_TEST_BROWSER") or shutil.which("chromium")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")
MARKUP = "</script><!--<img src=x onerror=document.title='ran'>{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def show(browser, tmp_path):
    """Open the report of these rows. It must raise nothing, and fetch nothing."""
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on(
        "request", lambda request: request.is_navigation_request() or faults.append(request.url)
    )

    def run(rows, **changes):
        folder = write(tmp_path / "run", rows, **changes)
        assert cli.main(["report", str(folder), "--format=html", "--out", str(tmp_path)]) == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield run
    page.close()
    assert faults == []


def column(page, title):
    place = page.locator("#grid th").all_inner_texts().index(title) + 1
    return page.locator(f"#grid .cell td:nth-child({place})").all_inner_texts()


KERNELS = [Activity(name="gemm<128, 64>", start_us=0, end_us=9.5, registers=168)]
ROWS = [
    *rounds("a/x", [9, 10, 11], kernels=KERNELS),
    row("a/x", 100, m=128),
    row("b/y", 20),
    row("b/y", 50, m=128),
    row("c/z", 1, status="wrong", reason="off by one"),
    row("d/w", 5, cache="warm"),
]


def test_filters_and_search_narrow_the_table(show):
    page = show(ROWS)
    page.select_option("#filter-impl", "b/y")
    assert column(page, "µs") == ["20.0", "50.0"]
    page.fill("#search", "128X4096")
    assert column(page, "µs") == ["50.0"]
    assert page.inner_text("#count") == "1 of 6 cells."
    page.select_option("#filter-impl", "All")
    page.fill("#search", "gemm<128")
    assert column(page, "Implementation") == ["a/x"]


def test_sorting_is_by_number_and_a_wrong_cell_is_always_last(show):
    page = show(ROWS)
    for order in (["5.00", "10.0", "20.0", "50.0", "100"], ["100", "50.0", "20.0", "10.0", "5.00"]):
        page.click("#grid th:text-is('µs'), #grid button:text-is('µs')")
        assert column(page, "µs") == [*order, "-"]


def test_the_baseline_switch_compares_only_like_with_like(show):
    page = show(ROWS)
    assert column(page, "Implementation") == ["a/x", "b/y", "a/x", "b/y", "d/w", "c/z"]
    assert column(page, "Speedup") == ["1.00x", "0.50x", "1.00x", "2.00x", "-", "-"]
    page.select_option("#baseline", "b/y@env-1")
    assert column(page, "Speedup") == ["2.00x", "1.00x", "0.50x", "1.00x", "-", "-"]


def test_a_row_opens_to_its_samples_and_kernels_and_the_plots_load(show):
    page = show(ROWS)
    page.locator(".cell").first.press("Enter")
    assert "Kernel, 0 to 9.5 µs: gemm<128, 64> (168 registers a thread)" in page.inner_text(
        ".detail"
    )
    assert "Round 3, µs: 5.5 11 110" in page.inner_text(".detail")
    assert page.locator(".detail circle").count() == 9
    page.locator(".cell").first.click()
    assert page.locator(".detail").count() == 0
    assert min(page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)")) > 0


def test_a_long_table_is_shown_in_pages(show):
    page = show([row("a/x", m, m) for m in range(1, 351)])
    assert page.locator(".cell").count() == 300
    page.click("#more")
    assert page.locator(".cell").count() == 350


def test_stored_text_stays_text(show):
    named = row(MARKUP, 1, notes=[MARKUP], kernels=[replace(KERNELS[0], name=MARKUP)])
    page = show([named, row("b/y", None, status="error", reason=MARKUP)], gpu=MARKUP)
    page.locator(".cell").first.click()
    assert page.title() == f"narrowbench: {MARKUP}"
    assert column(page, "Implementation")[0] == MARKUP
    assert page.inner_text(".detail").count(MARKUP) == 3
    assert page.inner_text("#answer strong") == MARKUP
    assert page.locator("img[src=x]").count() == 0


# On the model's two weights. c/z would win at M = 16, but is wrong on one of them.
LAYERS = [
    on_weight(
        impl, time, m, n, suite="dense", **({} if time else {"status": "wrong", "reason": "no"})
    )
    for m, by_impl in {
        1: {"a/x": (10, 10), "b/y": (30, 30), "narrowbench/triton": (1, 1)},
        16: {"a/x": (10, 90), "b/y": (30, 40), "c/z": (1, None), "narrowbench/triton": (1, 1)},
    }.items()
    for impl, times in by_impl.items()
    for n, time in zip((1, 2), times, strict=True)
]
CASTS = [
    row(f"q/{i}", i, op="fp8-quant", suite="casts", case={"m": 1, "k": 128}) for i in range(1, 5)
]


def test_three_actions_find_the_fastest_right_kernel_and_the_address_keeps_them(show):
    page = show(CASTS + LAYERS, models=[MODEL])
    assert page.inner_text("#answer strong") == "q/1"
    page.select_option("#pick-suite", "dense")
    page.select_option("#pick-model", "net, TP 2")
    page.select_option("#pick-m", "16")
    for _ in range(2):
        assert page.inner_text("#answer") == "Fastest right kernel: b/y."
        names, tracks = (
            page.locator(f"#chart .{kind}").all_inner_texts() for kind in ("name", "track")
        )
        assert list(zip(names, tracks, strict=True)) == [
            ("b/y", "0.700 ms, 1.00x"),
            ("a/x", "1.00 ms, 0.70x"),
            ("narrowbench/triton (ours)", "0.0200 ms, 35.00x"),
            ("c/z", "✗ wrong"),
        ]
        assert page.url.endswith("#suite=dense&op=fp8-gemm&model=net%2C+TP+2&m=16")
        page.reload()
    page.go_back()
    expect(page.locator("#answer strong")).to_have_text("a/x")

    # A model leads to a suite that has it, and a bad address still shows a chart.
    page.goto(page.url.partition("#")[0] + "#suite=gone&m=%")
    expect(page.locator("#answer strong")).to_have_text("q/1")
    page.select_option("#pick-model", "net, TP 2")
    assert page.input_value("#pick-suite") == "dense"
    page.click("p a[href='#page-dense']")
    assert page.is_visible("#page-dense h2")

    for width, height in ((1280, 720), (390, 750)):
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("scrollTo(0, 0)")
        assert 0 < page.locator(".bar").last.bounding_box()["y"] < height
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_warnings_follow_the_suite_and_bf16_has_its_name(show):
    case = {"m": 64, "n": 4096, "k": 4096}
    bf16 = row("torch/bf16", 30, op="bf16-gemm", role="yardstick", case=case)
    page = show([*CASTS, *ROWS[:-1], bf16])
    assert page.locator(".alarm:visible").count() == 0
    page.select_option("#pick-suite", "fp8-gemm")
    page.select_option("#pick-m", "64")
    assert "c/z in env-1" in page.inner_text(".alarm:visible")
    assert "BF16 (torch/bf16)" in page.locator("#chart .name").all_inner_texts()


@pytest.mark.slow
def test_several_runs_get_an_index_that_leads_to_each(browser, tmp_path):
    runs = {
        "../one": ("A", "lib-1", 10, 20),
        "two": ("B", "lib-1", 30, 5),
        "3": ("B", "lib-2", 15, 5),
    }
    for index, (run, (gpu, env, x, y)) in enumerate(runs.items()):
        rows = [row("a/x", x, env=env), row("b/y", y, env=env)]
        write(tmp_path / str(index), rows, run=run, gpu=gpu)
    folders = [str(tmp_path / str(index)) for index in range(3)]
    assert cli.main(["report", *folders, "--format=html", "--out", str(tmp_path / "site")]) == 0

    page = browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "site/index.html").as_uri())
    assert page.locator("h2").all_inner_texts() == [
        "Runs",
        "What to use",
        "Across versions",
        "Across GPUs",
    ]
    for run, fastest in (("../one", "a/x"), ("two", "b/y")):
        page.get_by_role("link", name=f"({run})").first.click()
        assert "/site/runs/" in page.url
        expect(page.locator("#answer strong")).to_have_text(fastest)
        page.click("text=All runs")
    page.click("text=all runs in one report")
    expect(page.locator("#count")).to_have_text("6 of 6 cells.")
    page.close()
