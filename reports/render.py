"""The report formats."""

from collections.abc import Callable
from pathlib import Path

from reports.errors import ReportError
from reports.exports import render_csv, render_json
from reports.load import Results
from reports.markdown import render_markdown

RENDERERS: dict[str, Callable[[Results, list[str]], str]] = {
    "md": render_markdown,
    "csv": render_csv,
    "json": render_json,
}


def write_reports(
    results: Results, formats: list[str], folder: Path, baselines: list[str]
) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise ReportError(f"--out {folder} is a file, not a folder")
    texts = {folder / f"report.{name}": RENDERERS[name](results, baselines) for name in formats}
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8", newline="")
    return list(texts)
