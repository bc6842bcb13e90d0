"""One kernel against its rivals, in few enough words for a pull request."""

from collections import Counter, defaultdict

from narrowbench.harness.records.cases import fields_text
from narrowbench.harness.records.results import FAILURES
from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.head_to_head import HeadToHead
from narrowbench.reports.analysis.sections import geometric_mean
from narrowbench.reports.results.load import Results
from narrowbench.reports.tables import caveats, figures, provenance
from narrowbench.reports.tables.table import Table

_APART, _HOST_BOUND = "†", "⌛"
_MOST_REASONS, _LONGEST_REASON = 4, 600
_MOST_OPEN_ROWS = 30
_COUNTS = {"wrong": "Wrong", "error": "Fails with an error", "timeout": "Times out"}


def title(pairs: list[HeadToHead], every: list[list[HeadToHead]]) -> str:
    """Give a kernel's title, with the environment and the run where another table has it too."""
    own = pairs[0].own
    twins = [
        x[0].own for x in every if (x[0].own["impl"], x[0].own["op"]) == (own["impl"], own["op"])
    ]
    name = own["impl"] + f"@{own['env']}" * any(twin["env"] != own["env"] for twin in twins)
    run = f", run {own['run']}" * any(twin["run"] != own["run"] for twin in twins)
    return f"{name}: {own['op']} on {'the CPU' if own['gpu'] == 'CPU' else own['gpu']}{run}"


def verdict(pairs: list[HeadToHead]) -> str:
    """Sum up how a kernel did against its rivals. One that is wrong anywhere gets no mean."""
    counts = Counter(pair.own["status"] for pair in pairs)
    parts = ["CPU run: these times say nothing about GPU kernels."] * (pairs[0].own["gpu"] == "CPU")
    parts += [
        f"{_COUNTS[x]} on {counts[x]} of {counted(len(pairs), 'case')}."
        for x in FAILURES
        if counts[x]
    ]
    if counts["wrong"]:
        return " ".join(parts)
    if counts["ok"] or not any(counts[status] for status in FAILURES):
        parts.append(f"Right and timed on {counts['ok']} of {counted(len(pairs), 'case')}.")
    if speedups := [pair.speedup for pair in pairs if pair.speedup]:
        tally = Counter(pair.outcome for pair in pairs if pair.speedup)
        outcomes = ", ".join(f"{name} on {count}" for name, count in tally.most_common())
        mean = figures.ratio(geometric_mean(speedups))
        parts.append(f"Against the best rival: {outcomes}; geometric mean {mean}.")
    elif counts["ok"]:
        parts.append("No right rival ran on the same inputs. --baseline can name an emulation.")
    return " ".join(parts)


def table(pairs: list[HeadToHead], name: str) -> Table:
    """Make the table of a kernel beside its best rival.

    Cases that the kernel does not take have no row. `notes` counts them.
    """
    shown = [pair for pair in pairs if pair.own["status"] != "unsupported"]
    common, names = _common_fields(pairs), _rival_names(pairs)
    rows = [
        [
            " ".join([own["shape"], *fields_text(f for f in own["fields"] if f not in common)]),
            _time(own),
            names[best["impl"], best["env"]] + _APART * pair.is_apart if best else "none",
            _time(best) if best else figures.ABSENT,
            _speedup(pair),
            figures.error(own["kernel_error"] if own["status"] == "ok" else None),
            figures.error(best["kernel_error"] if best else None),
        ]
        for pair, own, best in ((d, d.own, next(iter(d.rivals), None)) for d in shown)
    ]
    headers = ["Shape", "µs", "Best rival", "Rival's µs", "Speedup", "Error", "Rival's error"]
    caption = "Speedup is the rival's time over this kernel's"
    caption += ", with its 95% interval" * any(pair.interval for pair in pairs)
    caption += ". Error is the relative L2 distance from the exact answer: 0.002 is 0.2%."
    if any(pair.is_apart for pair in shown):
        caption += f" {_APART} From another run or card, so a small lead may be noise."
    if any(_HOST_BOUND in cell for row in rows for cell in row):
        caption += f" {_HOST_BOUND} It blocks the host, or its host time far exceeds this."
    return Table(name, headers, rows, (1, 3, 4, 5, 6), caption, len(rows) > _MOST_OPEN_ROWS)


def _common_fields(pairs: list[HeadToHead]) -> list[tuple[str, int | str]]:
    return [f for f in pairs[0].own["fields"] if all(f in pair.own["fields"] for pair in pairs)]


def _rival_names(pairs: list[HeadToHead]) -> dict[tuple[str, str], str]:
    rivals = dict.fromkeys((row["impl"], row["env"]) for pair in pairs for row in pair.rivals)
    homes = Counter([pairs[0].own["impl"], *(impl for impl, _ in rivals)])
    return {(impl, env): impl + f"@{env}" * (homes[impl] > 1) for impl, env in rivals}


def _time(row: Row) -> str:
    if row["status"] != "ok":
        return str(row["status"])
    return (
        figures.figure(row["time_us"])
        + caveats.mark(row)
        + f" {_HOST_BOUND}" * bool(row["host_bound"])
    )


def _speedup(pair: HeadToHead) -> str:
    bounds = " to ".join(figures.ratio(x).removesuffix("x") for x in pair.interval or ())
    return figures.ratio(pair.speedup) + f" ({bounds})" * bool(bounds)


def notes(pairs: list[HeadToHead]) -> list[str]:
    """Say why a case has no time, and what weakens the times that there are."""
    found = _reasons([pair.own for pair in pairs if pair.own["status"] != "ok"])
    timed = [pair for pair in pairs if pair.own["status"] == "ok"]
    if remarks := dict.fromkeys(note for pair in timed for note in pair.own["each_note"]):
        found.append(f"Notes on this kernel: {'; '.join(remarks)}.")
    if count := sum(pair.has_other_inputs for pair in pairs):
        found.append(
            f"In {counted(count, 'case')}, a rival that ran on other inputs is not compared."
        )
    sides = [[pair.own, *pair.rivals[:1]] for pair in timed]
    found += caveats.lines([row for rows in sides for row in rows])
    for sign, text in (
        (lambda row: row["throttled"], "The GPU was throttled"),
        (lambda row: row["other_processes"], "Another process was on the GPU"),
        (lambda row: row["tuned"] is False, "A kernel had no tuned configuration"),
    ):
        if count := sum(any(map(sign, rows)) for rows in sides):
            found.append(f"{text} in {counted(count, 'case')}.")
    if any(row["rounds"] == 1 for rows in sides if len(rows) > 1 for row in rows):
        found.append("One round gives no interval, so a small lead may be noise. Use --rounds 3.")
    return found


def _reasons(rows: list[Row]) -> list[str]:
    """Give a line for each reason why cases have no time, the worst first.

    The cases that failed one probe are one fault.
    """
    alike: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in sorted(
        rows, key=lambda row: (row["status"] != "wrong", row["status"] not in FAILURES)
    ):
        alike[row["status"], row["probe"] or row["reason"]].append(row)
    lines = []
    for first, *rest in list(alike.values())[:_MOST_REASONS]:
        reason = figures.text(first["reason"])
        if len(reason) > _LONGEST_REASON:  # A compiler puts the cause at either end.
            reason = f"{reason[: _LONGEST_REASON // 2]} [...] {reason[-_LONGEST_REASON // 2 :]}"
        others = f" and {len(rest)} more" * bool(rest)
        lines.append(f"{first['status'].capitalize()} at {first['shape']}{others}: {reason}")
    if more := Counter(x["status"] for own in list(alike.values())[_MOST_REASONS:] for x in own):
        counts = ", ".join(f"{count} {status}" for status, count in more.items())
        lines.append(f"The full report has the reasons for the rest: {counts}.")
    return lines


def setting(pairs: list[HeadToHead], results: Results) -> list[str]:
    """Say what was measured, where and how."""
    own, run = pairs[0].own, results.runs[pairs[0].own["run"]]
    rows = [row for pair in pairs for row in (pair.own, *pair.rivals)]
    places = {(row["run"], row["env"]) for row in rows}
    processes = [item for item in results.processes if (item.run, item.env) in places]
    drivers = dict.fromkeys(item.gpu.driver for item in processes if item.gpu and item.gpu.driver)
    device = ", ".join([own["gpu"], *(f"driver {driver}" for driver in drivers)])
    rounds = [pair.own["rounds"] for pair in pairs]
    rivals, fields = _rival_names(pairs).values(), fields_text(_common_fields(pairs))
    return [
        *[f"Rivals: {', '.join(sorted(rivals))}."] * bool(rivals),
        *[f"Every case has {' '.join(fields)}."] * bool(fields),
        f"{device}: {provenance.method(own['timer'], own['cache'], own['power'], rounds)}",
        *dict.fromkeys(provenance.versions(process, results) for process in processes),
        provenance.made_by(run),
    ]
