"""The advice as Markdown or JSON."""

import json
import re
from dataclasses import asdict

from narrowbench.harness.records.text import harmless
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.output import markdown
from narrowbench.reports.plots import Plot
from narrowbench.reports.tables.advice import details, fastest_first, screen, title
from narrowbench.reports.tables.advice_blocks import Block, Typed
from narrowbench.reports.tables.table import Table


def as_files(advice: Advice, *, has_details: bool = True) -> dict[str, str]:
    """Give the texts by their files' names, with the Markdown first."""
    has_curve = has_details and any(len(engine.advised.served) > 1 for engine in advice.engines)
    plot = Plot("What does each server give?", "advice.svg", "servers", (advice.engines,))
    blocks = [f"# {markdown.escape(f'Advice for {title(advice)}')}"]
    for engine in fastest_first(advice):
        blocks.append(f"## {markdown.escape(engine.env)}")
        for block in screen(advice, engine) + details(engine) * has_details:
            blocks += _block(block)
    blocks += [f"![{plot.title}]({plot.file})"] * has_curve
    files = {"advice.md": "\n\n".join(blocks) + "\n", "advice.json": _as_json(advice)}
    return files | ({plot.file: plot.svg} if has_curve else {})


def _as_json(advice: Advice) -> str:
    fields = json.loads(json.dumps(asdict(advice), allow_nan=False), parse_float=_rounded)
    return json.dumps(fields, indent=1) + "\n"


def _rounded(number: str) -> float:
    """Keep seven digits, since the last ones depend on the CPU's exp and log.

    The first rounding makes an exact half fall the same way everywhere.
    """
    return float(f"{float(f'{float(number):.12g}'):.7g}")


def _block(block: Block) -> list[str]:
    match block:
        case Table():
            return markdown.table_blocks([block])
        case Typed():
            text = "\n".join(map(harmless, block.lines))
            fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
            return [f"{fence}{block.language}\n{text}\n{fence}"]
        case list():
            return markdown.bullets(block)
    return [markdown.escape(block)]
