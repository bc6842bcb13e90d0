"""The HTML report, in a real Chromium with no network."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from narrowbench.harness.records.results import Activity
from narrowbench.matrix import cli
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


KERNELS = [Activity(name="gemm<128, 64>", start_us=0, end_us=9.5)]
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
    assert "Kernel, 0 to 9.5 µs: gemm<128, 64>" in page.inner_text(".detail")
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
    assert page.locator("img[src=x]").count() == 0
