"""The names of the report formats. The command line reads them, so this imports nothing slow."""

from enum import StrEnum

INDEX = "index.html"  # Of an HTML report of several runs.


class Format(StrEnum):
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"
    HTML = "html"
    BEST = "best"

    @property
    def file(self) -> str:
        return "report.best.json" if self is Format.BEST else f"report.{self}"
