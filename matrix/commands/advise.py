"""`narrowbench advise`: measure, verify if asked, then say what to type."""

import shutil
import sys
import textwrap
from pathlib import Path

from narrowbench.harness.records.text import counted, harmless
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.checkpoints.cutting import CutModel, cut_down
from narrowbench.matrix.catalog.models import Model
from narrowbench.matrix.commands.advice_files import advice_of, open_evidence, write_advice
from narrowbench.matrix.commands.run import exit_status, write_report
from narrowbench.matrix.commands.verify import verify
from narrowbench.matrix.execution.execute import HOW_TO_RESUME, INTERRUPTED, Outcome
from narrowbench.matrix.execution.where import Where
from narrowbench.matrix.planning.order import Order
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.tables import summary
from narrowbench.reports.tables.advice import Block, Typed, screen, title
from narrowbench.reports.tables.table import Table, printable

_WIDEST = 100


def forewarn(name: str, model: Model, order: Order, where: Where) -> None:
    """Of what would otherwise show only after minutes of installing and measuring."""
    assert order.question is not None
    whole = order.question.model
    if not model.path and name.lower() not in (whole.lower(), whole.lower().rpartition("/")[2]):
        terminal.say(f"Taking {name} to mean {whole}. For another model, give its whole name.")
    if order.device == "cpu" and not where.pythons:
        terminal.say("The engines' kernels need a GPU, so --device cpu can give no advice.")


def model_to_verify(model: Model, order: Order, *, is_on_cluster: bool) -> CutModel:
    """Call this before measuring, so that a refusal costs nothing."""
    question = order.question
    assert question is not None
    if is_on_cluster:
        raise UsageError("--verify contradicts --slurm; resume with it on a node that has the GPU")
    if question.ep_size > 1:
        raise UsageError("--verify contradicts --ep-sizes: one GPU alone would get every token")
    return cut_down(model.checkpoint, question.tp_size)


def preview_verifying(model: CutModel | None) -> None:
    if model:
        blocks = counted(model.blocks, "block")
        terminal.say(f"--verify would then start the real engine, on {blocks} of dummy weights.")


def conclude(
    order: Order, where: Where, outcome: Outcome, model: Model, cut: CutModel | None
) -> int:
    """Give the exit status."""
    folder, interrupted = outcome.folder, outcome.interrupted
    report, evidence = write_report(folder, []), open_evidence(folder)
    assert evidence is not None
    if cut and not interrupted:
        try:
            verify(order, where, evidence, cut, folder)
        except KeyboardInterrupt:
            terminal.say(f"Interrupted. {HOW_TO_RESUME.format(folder)}")
            interrupted = True
    written = write_advice(folder)
    advice = advice_of(evidence, folder, str(_served(model.path)) if model.path else None)
    show(advice)
    for line in (*summary.warnings(report.results, report.frame), f"Advice: {written[0]}"):
        terminal.say(line)
    if interrupted:
        return INTERRUPTED
    holds = all(check.holds for engine in advice.engines for check in engine.checks)
    return exit_status(report.results.measurements) or int(not holds)


def show(advice: Advice) -> None:
    for engine in advice.engines:
        _print([f"{engine.env}: {printable(title(advice))}"])
        for block in screen(advice, engine):
            if isinstance(block, Table):
                terminal.show_tables([block])
            else:
                _print(_lines(block))


def _served(path: Path) -> Path:
    """An engine takes the folder, and not its config."""
    return (path if path.is_dir() else path.parent).absolute()


def _lines(block: Block) -> list[str]:
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    match block:
        case Typed():
            return [f"    {harmless(block.text)}"]
        case list():
            wrapper.initial_indent, wrapper.subsequent_indent = "- ", "  "
            return [wrapper.fill(printable(line)) for line in block]
    return [wrapper.fill(printable(str(block)))]


def _print(lines: list[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join([*lines, ""]).encode(encoding, errors="replace").decode(encoding))
