"""Make the advice from stored results, and write it. This needs no GPU."""

from pathlib import Path

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.analysis.advice.served_lines import advise
from narrowbench.reports.analysis.advice.stored_checks import with_stored_checks
from narrowbench.reports.output.advice import as_files
from narrowbench.reports.output.overwrite import replace_reports
from narrowbench.reports.results.files import inert
from narrowbench.reports.results.load import load_results

_VERIFICATION_FILE = "verification.json"


def open_evidence(folder: Path) -> AdviceResults | None:
    """Load a folder's results for advice. None unless it holds one run, which `advise` made."""
    results = load_results([folder])
    run, *others = results.runs.values()
    return (
        AdviceResults(results, run, load_engines().engines)
        if run.has_advice and not others
        else None
    )


def advice_of(
    evidence: AdviceResults, folder: Path, model_path: str | None = None, tiles: str | None = None
) -> Advice:
    advice, file = advise(evidence, model_path, tiles), folder / _VERIFICATION_FILE
    if not file.is_file():
        return advice
    try:
        return with_stored_checks(advice, evidence.run.run, inert(read_text(file)))
    except ValueError as error:
        raise UsageError(f"{file} is damaged, or is another run's") from error


def advice_files(folder: Path, *, has_details: bool = True) -> dict[str, str]:
    """Give the texts of the advice's files by their names, with the Markdown first.

    A run that `advise` did not make has none.
    """
    if not (evidence := open_evidence(folder)):
        return {}
    return as_files(advice_of(evidence, folder), has_details=has_details)


def write_advice(folder: Path) -> list[Path]:
    replace_reports(folder, files := advice_files(folder))
    return [folder / name for name in files]
