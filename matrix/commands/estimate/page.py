"""The estimates and the command lines on a report's HTML page."""

from contextlib import suppress

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.commands.estimate.calibrations import published
from narrowbench.matrix.commands.estimate.command import estimate
from narrowbench.reports.analysis.estimate.calibration import Calibration
from narrowbench.reports.analysis.report import Report
from narrowbench.reports.output.document import Block, DocumentPart, with_content
from narrowbench.reports.tables import estimate as tables

_TRAFFIC = Traffic(users=[32])


def page_parts(report: Report) -> list[DocumentPart]:
    """Estimate, on each of a report's GPUs, the built-in models whose layers it has."""
    built_in = lookup.load_models().configs
    names = dict.fromkeys(model.name for model in report.likely_models if model.name in built_in)
    blocks = list[Block]()
    for gpu in _calibrations(report) if names else []:
        found = []
        for checkpoint in (lookup.find_one(name).checkpoint for name in names):
            with suppress(UsageError):  # This GPU has no times for its format.
                found.append(estimate(checkpoint, gpu, [], _TRAFFIC, [], with_formats=False)[0])
        if found:
            table = tables.overview(found)
            blocks += [table, [*tables.wait_note([table]), *tables.accuracy(found[0])]]
        blocks += tables.published(gpu.advice)
    return with_content([DocumentPart("Estimates and command lines", blocks)])


def _calibrations(report: Report) -> list[Calibration]:
    gpus = {process.gpu.name for process in report.results.processes if process.gpu}
    known = [item for item in published() if item.gpu in gpus]
    if len(known) == len(gpus):
        return known
    from narrowbench.matrix.commands.estimate.fitting import calibrations_of

    fitted = calibrations_of(report.results, published())
    return [*known, *(item for item in fitted if all(item.gpu != x.gpu for x in known))]
