"""Write reports into a folder, over only those that narrowbench wrote."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.writing import require_plain, write_files

_HEAD_BYTES = 1 << 20
# How each kind of file begins, in every release. The first glob that fits its name applies.
_OPENINGS = {
    "advice.md": r"# Advice for ",
    "advice.json": r'\{\n "model": .*\n "engines": ',
    "pull-request.md": r"### .*To repeat this",
    "*.md": r"# narrowbench: ",
    "report.best.json": r'\[\]\n|\[\n \{\n  "gpu": ',
    "report.json": r'\{\n "rows": \[\n  \{\n   "suite": ',
    "report.csv": r"suite,op,case,m,n,k,env,impl,",
    "*.html": r"<!doctype html>.{0,500}Content-Security-Policy.{0,300}<title>narrowbench",
    # Another program's matplotlib gives a date and a creator between these two.
    "*.svg": r"<\?xml.{0,1000}<cc:Work>\s*<dc:type [^>]*>\s*<dc:format>[^<]*</dc:format>\s*</cc",
}


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raise if any of these files exists, and is not one of narrowbench's."""
    for name in names:
        require_plain(folder, name)
        if (path := folder / name).exists() and not _is_ours(path):
            raise ReportError(
                f"{path} was not written by narrowbench, so it is not replaced; move it, or choose "
                "another folder with --out"
            )


def _is_ours(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        head = file.read(_HEAD_BYTES)
    opening = next(own for glob, own in _OPENINGS.items() if fnmatchcase(path.name, glob))
    return not head or bool(re.match(opening, head, re.DOTALL))


def replace_reports(folder: Path, texts: Mapping[str, str]) -> None:
    require_replaceable(folder, texts)
    write_files(folder, {name: text.encode(errors="replace") for name, text in texts.items()})
