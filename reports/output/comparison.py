"""A comparison as Markdown or JSON."""

import json
from dataclasses import asdict

from narrowbench.reports.compare import Comparison, Conclusion
from narrowbench.reports.output import markdown
from narrowbench.reports.tables.comparison import tables, warnings


def as_markdown(comparison: Comparison, conclusion: Conclusion) -> str:
    blocks = [f"## {markdown.escape(conclusion.text)}", comparison.tally]
    blocks += markdown.bullets(warnings(comparison))
    return "\n\n".join(blocks + markdown.table_blocks(tables(comparison)[::-1])) + "\n"


def as_json(comparison: Comparison, conclusion: Conclusion) -> str:
    cells = [
        {name: cell.new[name] for name in ("suite", "op", "case", "impl")}
        | {"verdict": cell.verdict.value, "reason": cell.reason, "ratio": cell.ratio}
        | dict(zip(("ratio_low", "ratio_high"), cell.interval or (None, None), strict=True))
        | {
            f"{side}_{name}": row[name]
            for side, row in (("old", cell.old), ("new", cell.new))
            for name in ("env", "status", "time_us", "kernel_error")
        }
        for cell in comparison.cells
    ]
    report = {
        "exit_status": conclusion.status,
        "conclusion": conclusion.text,
        "threshold": comparison.threshold,
        "cells": cells,
        "changes": [asdict(change) for change in comparison.changes],
        "warnings": warnings(comparison),
    }
    return json.dumps(report, indent=1, allow_nan=False) + "\n"
