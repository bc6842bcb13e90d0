"""`report --suite` and `--impl`: the results that a run with those options would have stored."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from narrowbench.harness.records.cells import Cell
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.load import Results
from narrowbench.reports.results.names import is_in


def is_named(globs: list[str], impl: str, env: str) -> bool:
    """Tell whether a glob names this implementation.

    A glob may end in @ENV, with the version or without, as in vllm/cutlass@vllm+mine.
    """
    return any(
        fnmatchcase(impl, wanted) and (not place or is_in(place, env))
        for wanted, _, place in (glob.partition("@") for glob in globs)
    )


def of_suites(results: Results, suites: list[str]) -> Results:
    if not suites:
        return results
    known = dict.fromkeys(row.suite for row in results.measurements if row.role != "ceiling")
    if unknown := [name for name in suites if name not in known]:
        raise ReportError(f"--suite {unknown[0]!r} is not in the results: {', '.join(known)}")
    return _keeping(results, lambda cell: cell.suite in suites)


def of_impls(results: Results, globs: list[str]) -> Results:
    if not globs:
        return results
    named = require_named(globs, [row for row in results.measurements if row.role != "ceiling"])
    return _keeping(results, lambda cell: (cell.impl, cell.env) in named)


def require_named(
    globs: list[str], cells: Sequence[Cell], option: str = "--impl"
) -> set[tuple[str, str]]:
    """Give the implementations that the globs name, each with its environment.

    Refuse a glob that names none.
    """
    known = {(cell.impl, cell.env) for cell in cells}
    for glob in globs:
        if not any(is_named([glob], *pair) for pair in known):
            choices = sorted({f"{impl}@{env}" if "@" in glob else impl for impl, env in known})
            raise ReportError(f"{option} {glob!r} matches none of {', '.join(choices)}")
    return {pair for pair in known if is_named(globs, *pair)}


def _keeping(results: Results, is_wanted: Callable[[Cell], bool]) -> Results:
    """Keep the wanted cells and their environments' ceilings, from which the roofline comes."""
    rows = results.measurements
    places = {(row.run, row.env) for row in rows if row.role != "ceiling" and is_wanted(row)}
    return results.narrowed(
        lambda run, cell: (run, cell.env) in places and (cell.role == "ceiling" or is_wanted(cell))
    )
