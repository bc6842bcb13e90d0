"""The manual's generated page, and its links."""

import re

import pytest

from tests.support import ROOT, reference

PAGES = sorted(str(x.relative_to(ROOT)) for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))


def anchors_of(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())  # A shell comment is no heading.
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.text(), "run python -m tests.support.reference"


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    page = ROOT / name
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
