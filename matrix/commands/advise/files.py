"""Make the advice from stored results, and write it. This needs no GPU."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import read_text
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.command_lines import advise
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.analysis.advice.verification import Verification, with_checks
from narrowbench.reports.output.advice import as_json, as_markdown
from narrowbench.reports.output.overwrite import replace_reports
from narrowbench.reports.results.files import inert
from narrowbench.reports.results.load import load_results
from narrowbench.reports.results.writing import write_whole

_VERIFICATION_FILE = "verification.json"
_VERIFICATION = TypeAdapter(Verification)


def open_evidence(folder: Path) -> AdviceResults | None:
    """Load a folder's results for advice. None unless it holds one run, which `advise` made."""
    results = load_results([folder])
    run, *others = results.runs.values()
    return (
        AdviceResults(results, run, load_engines().engines) if run.question and not others else None
    )


def advice_of(evidence: AdviceResults, folder: Path, model_path: str | None = None) -> Advice:
    advice, verification = advise(evidence, model_path), read_verification(evidence, folder)
    return with_checks(advice, evidence, verification) if verification else advice


def advice_files(folder: Path) -> dict[str, str]:
    """Give the texts of the advice's files by their names, with the Markdown first.

    A run that `advise` did not make has none.
    """
    if not (evidence := open_evidence(folder)):
        return {}
    advice = advice_of(evidence, folder)
    return {"advice.md": as_markdown(advice), "advice.json": as_json(advice)}


def write_advice(folder: Path) -> list[Path]:
    replace_reports(folder, files := advice_files(folder))
    return [folder / name for name in files]


def read_verification(evidence: AdviceResults, folder: Path) -> Verification | None:
    file, question = folder / _VERIFICATION_FILE, evidence.question
    if not file.is_file():
        return None
    try:
        found = _VERIFICATION.validate_json(inert(read_text(file)))
    except ValidationError as error:
        raise UsageError(f"{file} is damaged: {error.errors()[0]['msg']}") from error
    traced = [start.steps for start in found.starts if not start.failure]
    is_its_own = (
        (found.run, len(found.counts))
        == (evidence.run.run, len(question.as_served(is_fused=False).layers))
        and min(found.counts) > 0
        and all([step.tokens for step in steps] == question.steps for steps in traced)
        and all(min(step.wall_us, step.device_us) > 0 for steps in traced for step in steps)
    )
    if not is_its_own:
        raise UsageError(f"{file} does not fit the run beside it")
    return found


def write_verification(verification: Verification, folder: Path) -> None:
    write_whole(folder / _VERIFICATION_FILE, _VERIFICATION.dump_json(verification, indent=1))
