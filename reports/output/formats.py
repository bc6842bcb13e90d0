"""The names of the report formats. The command line reads them, so this imports nothing slow."""

from enum import StrEnum

INDEX = "index.html"  # Of an HTML report of several runs.
PAGES = "pages"
# The pages that a report has beside its suites'.
MODELS, VERSIONS, CONDITIONS = "whole-models", "versions-and-gpus", "conditions"


class ReportFormat(StrEnum):
    MARKDOWN = "md"
    SUMMARY = "summary"
    CSV = "csv"
    JSON = "json"
    HTML = "html"
    BEST = "best"

    @property
    def file(self) -> str:
        others = {ReportFormat.BEST: "report.best.json", ReportFormat.SUMMARY: "report.summary.md"}
        return others.get(self, f"report.{self}")
