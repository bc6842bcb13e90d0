"""`narrowbench advise`: what it says before and after the measuring."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowbench.harness.records.text import counted, harmless
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import NoGpuError
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models.lookup import Model
from narrowbench.matrix.commands.advise.files import advice_of, open_evidence, write_advice
from narrowbench.matrix.commands.layers import say_which_model
from narrowbench.matrix.commands.run import exit_status, write_report
from narrowbench.matrix.execution.execute import INTERRUPTED, RunOutcome
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.reports.analysis.advice.engines import EngineSpec, ServerSettings
from narrowbench.reports.analysis.advice.findings import Advice
from narrowbench.reports.tables import summary
from narrowbench.reports.tables.advice import fastest_first, screen, title
from narrowbench.reports.tables.advice_blocks import Block, Typed
from narrowbench.reports.tables.table import Table, printable

_WIDEST = 100


def forewarn(
    name: str, model: Model, spec: RunSpec, execution: ExecutionOptions, *, is_dry: bool
) -> None:
    """Warn of what would otherwise show only after minutes of installing and measuring."""
    assert spec.question is not None
    say_which_model(name, model)
    if spec.question.files and not is_dry:
        terminal.say("After the lone layers, a few servers start. Each takes one to three minutes.")
    if spec.device == "cpu" and not execution.pythons:
        terminal.say("The engines' kernels need a GPU, so --device cpu can give no advice.")


@contextmanager
def pointing_to_estimate(model: str) -> Iterator[None]:
    """Tell someone who has no GPU what answers without one."""
    try:
        yield
    except NoGpuError as error:
        raise NoGpuError(
            f"advise measures on a GPU, but {error.__cause__ or error}. For an answer without "
            f"one, and any published advice: narrowbench estimate {shlex.quote(model)} --on h200"
        ) from error


def preview(spec: RunSpec) -> None:
    """Add to a dry run the command lines that the advice will start from."""
    assert spec.question is not None
    for env in spec.envs:
        engine = load_engines().engines[env.vendor]
        default = engine.command(spec.question.model, spec.question, ServerSettings({}, []))
        terminal.say(f"The default for {env.name} is: {default}")
        planned = {(cell.op, cell.impl) for cell in spec.plan if cell.env == env.name}
        for flag in engine.flags:
            if values := [x.value for x in flag.backends if planned & x.impls.items()]:
                terminal.say(f"  It would try {flag.name}: {', '.join(dict.fromkeys(values))}")
        for line in _server_flags(engine) if spec.question.files else ():
            terminal.say(f"  {line}")
    if spec.question.files and (traffic := spec.question.traffic):
        terminal.say(
            "After the lone layers, it would start a few real servers on dummy weights, for one to "
            "three minutes each: the default, then one for each promising flag. On the loopback "
            f"address, {', '.join(map(str, traffic.users))} users would send each "
            f"{traffic.prompt_tokens} tokens and ask for {traffic.output_tokens}."
        )
        if spec.verifies:
            rounds = counted(spec.question.rounds, "more time")
            terminal.say(f"To verify them, each printed server would then start {rounds}.")
        terminal.say("Cells in other formats than the model's own are for the lossy command line.")


def _server_flags(engine: EngineSpec) -> Iterator[str]:
    if sizes := [flag for flag in (engine.graph_flag, engine.step_flag) if flag]:
        yield f"If a server's steps call for it, it would raise {' or '.join(sizes)}"
    if engine.with_graphs:
        yield f"Larger graphs come with {' '.join(map(' '.join, engine.with_graphs.items()))}"
    if lossy := [f"{flag.name} {flag.value}" for flag in engine.lossy]:
        yield f"For the lossy line, where the model allows, it would try {' and '.join(lossy)}"


def conclude(spec: RunSpec, outcome: RunOutcome, model: Model, tiles: Path | None) -> int:
    """Write and show the advice. Give the exit status."""
    folder = outcome.folder
    report, evidence = write_report(folder, []), open_evidence(folder)
    assert evidence is not None
    written = write_advice(folder)
    paths = (str(_served(path)) if path else None for path in (model.path, tiles))
    advice = advice_of(evidence, folder, *paths)
    show(advice)
    for line in (*summary.warnings(report.results, report.frame), f"Advice: {written[0]}"):
        terminal.say(line)
    if outcome.interrupted:
        return INTERRUPTED
    holds = all(x.checks and all(check.holds for check in x.checks) for x in advice.engines)
    return exit_status(report.results.measurements) or int(spec.verifies and not holds)


def show(advice: Advice) -> None:
    for engine in fastest_first(advice):
        _print([f"{engine.env}: {printable(title(advice))}"])
        for block in screen(advice, engine):
            if isinstance(block, Table):
                terminal.show_tables([block])
            else:
                _print(_lines(block))


def _served(path: Path) -> Path:
    """Give the path to serve: an engine takes the folder, and not its config."""
    return (path if path.is_dir() else path.parent).absolute()


def _lines(block: Block) -> list[str]:
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    match block:
        case Typed():
            return [f"    {harmless(line)}" for line in block.lines]
        case list():
            wrapper.initial_indent, wrapper.subsequent_indent = "- ", "  "
            return [wrapper.fill(printable(line)) for line in block]
    return [wrapper.fill(printable(str(block)))]


def _print(lines: list[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join([*lines, ""]).encode(encoding, errors="replace").decode(encoding))
