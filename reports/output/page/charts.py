"""The data behind the chart that opens the page. The script only shows what is worked out here."""

from collections import defaultdict
from typing import Any

from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.comparison_rules import OWN
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.analysis.sections import Section, ranking
from narrowbench.reports.analysis.views import View, views
from narrowbench.reports.plots.styles import YARDSTICK, style_of
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.recommendations import marked

_MOST_SHAPES = 24
# Of a column that has no bar, the first of these that it met is shown.
_WORST_FIRST = ["wrong", "error", "timeout", "not ranked"]


def works(report: Report) -> list[dict[str, Any]]:
    """Give the charts' data for each section."""
    found = []
    for section in report.sections:
        statuses: dict[str, dict[str, str]] = defaultdict(dict)
        failed = section.cells[section.cells["status"].isin(_WORST_FIRST)]
        for line, name, status in zip(
            failed["line"], failed["column"], failed["status"], strict=True
        ):
            statuses[line][name] = status
        own = list(views(section, report.likely_models))
        own = own or [View(None, [], {}, (), [("", line) for line in section.lines])]
        found.append(
            {
                "suite": section.first["suite"],
                "name": section.name,
                "axis": "Mode" if section.first["mode"] else section.operation.axes[0].upper(),
                "breadth": section.breadth,
                "views": [_chart(view, section, statuses) for view in own],
            }
        )
    return found


def _chart(view: View, section: Section, statuses: dict[str, dict[str, str]]) -> dict[str, Any]:
    ends = dict.fromkeys(map(str, [*view.places[:1], *view.places[-1:]]))
    met = {pair for _, label in view.lines for pair in statuses.get(label, {}).items()}
    failures = {
        name: status
        for status in reversed(_WORST_FIRST)
        for name, own in sorted(met)
        if own == status and name not in view.times_us
    }
    return {
        "model": _model_name(view.model),
        "m": " to ".join(ends) or "All",
        "fastest": [marked(name, section) for name in view.leaders],
        "remark": _remark(view, section),
        "bars": _bars(view, section),
        "failures": list(failures.items()),
        "caption": _caption(view, section),
        "shapes": [_shape(*pair, section) for pair in view.lines[:_MOST_SHAPES]]
        * bool(view.places),
    }


def _model_name(model: PlannedModel | None) -> str:
    if model is None:
        return ""
    return f"{model.name}, TP {model.tp_size}" + f", EP {model.ep_size}" * (model.ep_size > 1)


def _remark(view: View, section: Section) -> str:
    if not view.leaders:
        return "No library's kernel has a time here."
    yardstick = section.yardstick
    times = [view.times_us.get(name) for name in yardstick.columns] if yardstick else []
    if not (yardstick and any(times)):
        return ""
    ratio = min(filter(None, times)) / view.times_us[view.leaders[0]]
    if ratio > 1:
        return f"That is {figures.ratio(ratio)} as fast as {yardstick.name}."
    return f"But {yardstick.name} is {figures.ratio(1 / ratio)} as fast."


def _bars(view: View, section: Section) -> list[dict[str, Any]]:
    """Give a chart's bars.

    The choices come first. The others may run off the scale, so as not to flatten them.
    """
    times = view.times_us
    chosen = [time for name, time in times.items() if name in section.choices]
    best = times[view.leaders[0]] if view.leaders else None
    scale = min(max(times.values(), default=1), 1.3 * max(chosen, default=float("inf")))
    unit, per_unit = ("ms", 1000) if view.model else ("µs", 1)
    bars = []
    for name in sorted(times, key=lambda name: (name not in section.choices, times[name])):
        impl, is_choice = section.impls[name], name in section.choices
        is_scale = section.yardstick and name in section.yardstick.columns
        kind = " (ours)" if impl.startswith(OWN) else " (emulation)"
        label = name + kind * (not is_choice and name in section.contenders)
        if is_scale and section.yardstick:
            label = f"{section.yardstick.name} ({name.removesuffix(' (yardstick)')})"
        text = f"{figures.figure(times[name] / per_unit)} {unit}"
        bars.append(
            {
                "name": label,
                "colour": (YARDSTICK if is_scale else style_of(impl)).colour,
                "share": round(min(1, times[name] / scale), 3),
                "text": "… " * (times[name] > scale)
                + text
                + (f", {figures.ratio(best / times[name])}" if best else ""),
                "kind": "fastest" if name in view.leaders else "" if is_choice else "aside",
            }
        )
    return bars


def _caption(view: View, section: Section) -> str:
    count = len(view.lines)
    what = f"A geometric mean over {count} shapes." if count > 1 else "One shape."
    if view.model:
        names = ", ".join(dict.fromkeys(name for name, _ in view.lines))
        what = f"The sum over all blocks of {names}, with no separate cast of the activations."
    return (
        f"{section.title}. Shorter is faster, and a ratio is speed against the fastest. {what} "
        "A kernel that did not run them all has no bar, and a striped one is shown only for scale."
    )


def _shape(layer: str, label: str, section: Section) -> list[str]:
    line = section.latest[label]
    times = [line[name]["time_us"] for name in ranking(line, section.choices)]
    return [
        f"{layer}: {label}" if layer else label,
        " = ".join(section.leaders.get(label, [])) or figures.ABSENT,
        figures.figure(times[0] if times else None),
        figures.ratio(times[1] / times[0] if times[1:] else None),
    ]
