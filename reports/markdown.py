"""The Markdown report."""

import html
import re

from tabulate import tabulate

from reports import outcomes, summary
from reports.baselines import choose_baselines
from reports.collate import collate
from reports.comparison import comparison_tables
from reports.load import Results
from reports.provenance import provenance_tables
from reports.sections import split_sections
from reports.table import Table

# An underscore inside a word is not emphasis.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(results: Results, baselines: list[str]) -> str:
    frame = collate(results)
    devices = ", ".join("CPU run" if gpu == "CPU" else gpu for gpu in frame["gpu"].unique())
    blocks = [f"# narrowbench: {escape(devices)}", summary.tally(frame)]
    blocks += bullets(summary.warnings(results, frame))
    for section in split_sections(frame):
        blocks += [f"## {escape(section.title)}", escape(section.setting)]
        blocks += table_blocks(comparison_tables(section, choose_baselines(section, baselines)))
    not_run = outcomes.not_run(frame)
    blocks += ["## Not measured", _pipe_table(not_run) if not_run.rows else "Every cell ran."]
    blocks += ["## Conditions", *table_blocks([outcomes.ceilings(frame), outcomes.notes(frame)])]
    blocks += ["## Provenance", *table_blocks(provenance_tables(results, frame))]
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    """Keep text as text, on one line."""
    one_line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return _SPECIAL.sub(r"\\\g<0>", html.escape(one_line, quote=False))


def bullets(lines: list[str]) -> list[str]:
    """One block, or none."""
    return ["\n".join(f"- {escape(line)}" for line in lines)] if lines else []


def table_blocks(tables: list[Table]) -> list[str]:
    blocks = []
    for table in (table for table in tables if table.rows):
        body = [_pipe_table(table), *([escape(table.caption)] if table.caption else [])]
        if table.detail:
            title = html.escape(" ".join(table.title.split()))
            blocks += [f"<details>\n<summary>{title}</summary>", *body, "</details>"]
        else:
            blocks += [f"### {escape(table.title)}", *body]
    return blocks


def _pipe_table(table: Table) -> str:
    return tabulate(
        [[escape(cell) for cell in row] for row in table.rows],
        headers=[escape(header) for header in table.headers],
        tablefmt="pipe",
        disable_numparse=True,
        colalign=["right" if i in table.numeric else "left" for i in range(len(table.headers))],
    )
