"""What `tune` leaves in its folder, and what it prints."""

import json
import shlex
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from narrowbench.harness.records.cases import fields_text, shape_text
from narrowbench.harness.records.jsonl import plain
from narrowbench.harness.records.tiles import RECORD_FILE
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.commands.tune.evaluator import Rejection
from narrowbench.matrix.commands.tune.findings import Count, TunedLayer
from narrowbench.matrix.commands.tune.layers import TuningPlan
from narrowbench.reports.results.writing import require_plain
from narrowbench.reports.tables.table import Table

LOG_FILE = "tuning.log"
_HEADERS = ["Tokens", "Default µs", "Best µs", "Speedup", "95% interval", "Best tile", "Written"]
_KINDS = {"wrong": "wrong", "timeout": "hung"}
_MOST_SHOWN = 3


def require_free(folder: Path, names: list[str]) -> None:
    for name in names:
        require_plain(folder, name)
        if (folder / name).exists():
            raise UsageError(f"--out {folder} already holds {name}; choose a new folder")


def keep_log(folder: Path, log: str) -> None:
    with (folder / LOG_FILE).open("a", encoding="utf-8") as file:
        file.write(scrub(log))


def record(
    facts: dict[str, Any], layers: list[TunedLayer], rejected: list[Rejection], files: list[str]
) -> str:
    found = layers[0].found
    whole = facts | {
        "library": found.library,
        "gpu": found.gpu,
        "variable": found.schedule.variable,
        "files": files,
        "counts": [_entry(count) for layer in layers for count in layer.counts],
        "rejected": rejected,
    }
    return json.dumps(plain(whole), indent=1) + "\n"


def _entry(count: Count) -> dict[str, Any]:
    speedup = count.speedup
    return {
        "case": count.cell.case,
        "tiles_in_grid": len(count.grid),
        "tiles_timed": len(count.ranking),
        "default": count.default,
        "best": count.best,
        "default_us": count.default_us,
        "best_us": count.best_us,
        "speedup": speedup and speedup.value,
        "interval": speedup and speedup.interval(),
        "written_for": count.span,
    }


def show(
    plan: TuningPlan,
    layers: list[TunedLayer],
    rejected: list[Rejection],
    folder: Path,
    files: list[str],
) -> None:
    terminal.show_tables([_table(plan, layer) for layer in layers])
    _say_rejected(rejected)
    terminal.say(f"Every figure and reason: {folder / RECORD_FILE}")
    if not files:
        print("The default is as good at every token count, so there is no file to load.")
        return
    variable = layers[0].found.schedule.variable
    print("A fresh process loaded these files, and launched their tiles:")
    print("".join(f"  {name}\n" for name in files))
    print(f"Start the server with {plan.engine.flag}, after:")
    print(f"  export {variable}={shlex.quote(str(folder.absolute()))}")


def _table(plan: TuningPlan, layer: TunedLayer) -> Table:
    parts, gpu = layer.counts[0].cell.parts, layer.found.gpu
    sizes = shape_text({axis: size for axis, size in parts.sizes.items() if axis != "m"})
    caption = (
        f"{sizes} {' '.join(fields_text(parts.fields))}, in {layer.found.library} on "
        f"{gpu.name if gpu else 'the CPU'}. A tile is M x N x K, its group, warps and stages."
    )
    rows = list(map(_row, layer.counts))
    return Table(f"{plan.model}: {layer.name}", _HEADERS, rows, (0, 1, 2, 3), caption)


def _row(count: Count) -> list[str]:
    known, speedup = [str(count.tokens), f"{median(count.default_us):.1f}"], count.speedup
    if not (speedup and (interval := speedup.interval())):
        return [*known, "", "", "", "", "no: no other tile passed"]
    figures = f"{median(count.best_us):.1f}", f"{speedup.value:.2f}x"
    span = " to ".join(map(str, dict.fromkeys(count.span or ())))
    written = f"for {span}" if span else "no: the default is as good"
    return [*known, *figures, "{:.2f} to {:.2f}".format(*interval), str(count.best), written]


def _say_rejected(rejected: list[Rejection]) -> None:
    kinds = Counter(_KINDS.get(item.status, "did not compile or run") for item in rejected)
    if kinds:
        terminal.say(f"Rejected tiles: {', '.join(f'{n} {kind}' for kind, n in kinds.items())}.")
    for item in [item for item in rejected if item.status == "wrong"][:_MOST_SHOWN]:
        terminal.say(f"  {item.tile} is wrong at M = {item.tokens}: {item.reason}")
