"""`report --impl`: Markdown to paste into a pull request."""

import re

from narrowbench.harness.records.text import harmless
from narrowbench.reports.analysis.head_to_head import HeadToHead
from narrowbench.reports.output import markdown
from narrowbench.reports.results.load import Results
from narrowbench.reports.tables import head_to_head as tables

_ABOUT_PATHS = (
    "Each PATH is a Python that has that environment's packages. Without its --python, a pinned "
    "environment is installed from its lock."
)
_MOST_OPEN_LINES = 12


def render_pull_request(
    every: list[list[HeadToHead]], results: Results, commands: list[list[str]]
) -> str:
    """Write the head-to-head tables, and the commands that repeat them.

    Each command is a list of quoted pieces, between which a line may break.
    """
    blocks = []
    for pairs in every:
        title = tables.title(pairs, every)
        table = tables.table(pairs, f"All {len(pairs)} cases")
        body = markdown.table_blocks([table]) if table.rows else []
        blocks += [f"### {markdown.escape(title)}", markdown.escape(tables.verdict(pairs))]
        blocks += body if table.detail else body[1:]  # Without a second heading.
        blocks += markdown.bullets([*tables.notes(pairs), *tables.setting(pairs, results)])
    script = harmless("\n".join(map(_wrapped, commands)))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", script))])
    code = f"{fence}sh\n{script}\n{fence}"
    if script.count("\n") < _MOST_OPEN_LINES:
        blocks += ["To repeat this:", code]
    else:
        blocks += ["<details>\n<summary>To repeat this</summary>", code, "</details>"]
    if "=PATH" in script:
        blocks.append(_ABOUT_PATHS)
    return "\n\n".join(blocks) + "\n"


def _wrapped(pieces: list[str]) -> str:
    lines = [pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) < 96:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"  {piece}")
    return " \\\n".join(lines)
