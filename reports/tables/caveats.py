"""One line for each caveat, and for each thing that a reader's own server would need."""

from collections import defaultdict
from collections.abc import Iterable

from narrowbench.harness.records.caveats import BY_NAME, SCRIPT_FOLDER
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.tables import figures

MARK = "⚠"
COLUMNS = ["op", "impl", "status", "library", "caveats", "caveats_passed"]
COLUMNS += ["needs_compat", "lacked_kernel"]
_MOST_NAMED = 4


def mark(row: Row) -> str:
    return MARK if row["caveats"] else ""


def lines(rows: list[Row]) -> list[str]:
    """Give the lines for these rows, which need only `COLUMNS`."""
    met: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for name in row["caveats"]:
            met[name].append(row)
    found = [_caveat(name, own) for name, own in met.items()]
    return [*found, *_gone(rows), *_needs([row for row in rows if row["status"] == "ok"])]


def _caveat(name: str, rows: list[Row]) -> str:
    if name not in BY_NAME:
        return f"{MARK} {_kernels(rows)} has the caveat {name}, which a later narrowbench explains."
    caveat = BY_NAME[name]
    script = f"narrowbench's {SCRIPT_FOLDER}/{caveat.script} shows it."
    line = f"{_kernels(rows)}: it {caveat.line} {script}"
    if all(row["status"] == "wrong" for row in rows):
        return f"Wrong only by a known limit, for which a new run would give it a time: {line}"
    return f"{MARK} {line}"


def _gone(rows: list[Row]) -> Iterable[str]:
    """Give a line for each caveat that is gone.

    It is gone if a newer release passed its probes, and met it nowhere.
    """
    met = {(name, row["library"]) for row in rows for name in row["caveats"]}
    passed: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        for name in row["caveats_passed"]:
            passed[name, row["library"]].append(row)
    for (name, library), own in passed.items():
        if (name, library) not in met and name in BY_NAME and BY_NAME[name].is_newer(library):
            yield f"Gone in {library}, for {_kernels(own)}: that it {BY_NAME[name].limit}."


def _needs(rows: list[Row]) -> Iterable[str]:
    if own := [row for row in rows if row["needs_compat"]]:
        yield compat_line(_kernels(own))
    for lacked in dict.fromkeys(filter(None, (row["lacked_kernel"] for row in rows))):
        yield cubins_line(_kernels([row for row in rows if row["lacked_kernel"] == lacked]), lacked)


def compat_line(kernels: str) -> str:
    return (
        f"{kernels} ran with NVIDIA's forward-compatibility libraries. With this driver, a server "
        "needs them too: vLLM's image has them behind VLLM_ENABLE_CUDA_COMPATIBILITY=1."
    )


def cubins_line(kernels: str, lacked: str) -> str:
    return (
        f"{kernels} is the engine's next choice, since FlashInfer's cubins could not be fetched. "
        f"A server that can fetch them runs {lacked}."
    )


def _kernels(rows: list[Row]) -> str:
    impls, ops = (list(dict.fromkeys(row[name] for row in rows)) for name in ("impl", "op"))
    return f"{figures.some(impls, _MOST_NAMED)} ({figures.some(ops, _MOST_NAMED)})"
