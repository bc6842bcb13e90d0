"""The advice as Markdown or JSON."""

import json
import re
from dataclasses import asdict

from narrowbench.harness.records.text import harmless
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.output import markdown
from narrowbench.reports.tables.advice import Block, Typed, details, screen, title
from narrowbench.reports.tables.table import Table


def as_markdown(advice: Advice) -> str:
    blocks = [f"# {markdown.escape(f'Advice for {title(advice)}')}"]
    for engine in advice.engines:
        blocks.append(f"## {markdown.escape(engine.env)}")
        for block in (*screen(advice, engine), *details(engine)):
            blocks += _block(block)
    return "\n\n".join(blocks) + "\n"


def as_json(advice: Advice) -> str:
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
            fence = "`" * max([2, *map(len, re.findall("`+", block.text))]) + "`"
            return [f"{fence}sh\n{harmless(block.text)}\n{fence}"]
        case list():
            return markdown.bullets(block)
    return [markdown.escape(block)]
