"""A comparison as Markdown or JSON."""

import json
from dataclasses import asdict

from narrowbench.reports.compare import Comparison, Conclusion
from narrowbench.reports.compare.verdicts import CARD_ALLOWANCE
from narrowbench.reports.output import markdown
from narrowbench.reports.tables.comparison import further_tables, warnings, worst_cells


def as_markdown(comparison: Comparison, conclusion: Conclusion) -> str:
    blocks = [f"## {markdown.escape(conclusion.text)}", comparison.tally]
    blocks += markdown.table_blocks(worst_cells(comparison))
    blocks += markdown.bullets(warnings(comparison))
    return "\n\n".join(blocks + markdown.table_blocks(further_tables(comparison))) + "\n"


def as_json(comparison: Comparison, conclusion: Conclusion) -> str:
    cells = [
        {name: cell.new[name] for name in ("suite", "op", "case", "impl", "role")}
        | {"verdict": cell.verdict.value, "reason": cell.reason, "ratio": cell.ratio}
        | {"changed_card": cell.changed_card}
        | dict(zip(("ratio_low", "ratio_high"), cell.interval or (None, None), strict=True))
        | {
            f"{side}_{name}": row[name]
            for side, row in (("old", cell.old), ("new", cell.new))
            for name in ("env", "status", "time_us", "kernel_error", "rounds")
        }
        for cell in comparison.cells
    ]
    report = {
        "conclusion": conclusion.text,
        "exit_status": conclusion.status,
        "coverage": asdict(comparison.coverage),
        "threshold": comparison.threshold,
        "card_allowance": CARD_ALLOWANCE if comparison.coverage.across_cards else 0,
        "cells": cells,
        "warnings": warnings(comparison),
        "changes": [asdict(change) for change in comparison.changes],
    }
    # The conclusion shares the brace's line, so that it is the first line here too.
    return "{" + json.dumps(report, indent=1, allow_nan=False).removeprefix("{\n ") + "\n"
