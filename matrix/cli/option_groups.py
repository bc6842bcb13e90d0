"""Groups of options that several commands share. Each is declared once, as a function's parameters.

A command takes a group as a parameter whose default is `group(function)`, and gets what that makes.
"""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.matrix.cli import options
from narrowbench.matrix.cli.errors import plain_errors
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.selection import Selection

if TYPE_CHECKING:
    from narrowbench.matrix.execution.slurm import Cluster

_Parameters = list[inspect.Parameter]
# Each user holds a connection, and a process may have 1024 files open.
_MOST_TOKENS, _MOST_USERS = 1 << 20, 1000
_TOKEN_UNITS = {"": 1, "k": 1000, "K": 1024}  # As in vLLM's own options.


@dataclass(frozen=True)
class _Group:
    build: Callable[..., Any]
    parameters: _Parameters


def group(build: Callable[..., Any], without: Collection[str] = (), **others: Any) -> Any:
    """Give a group's options, but for some. `others` gives an option another annotation."""
    own = inspect.signature(build).parameters
    kept = (item for name, item in own.items() if name not in without)
    return _Group(build, [x.replace(annotation=others.get(x.name, x.annotation)) for x in kept])


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command as Typer needs it, with each group's options in the group's place."""
    declared = inspect.signature(command).parameters.values()
    groups = {item.name: item.default for item in declared if isinstance(item.default, _Group)}

    @functools.wraps(command)
    def call(**given: Any) -> None:
        with plain_errors():
            for name, own in groups.items():
                given[name] = own.build(**{x.name: given.pop(x.name) for x in own.parameters})
            command(**given)

    flat = [
        x
        for item in declared
        for x in (groups[item.name].parameters if item.name in groups else [item])
    ]
    vars(call)["__signature__"] = inspect.Signature(flat)
    call.__annotations__ = {item.name: item.annotation for item in flat}
    return call


def selection_options(
    suites: options.Suites = None,
    quick: Annotated[bool, Option("--quick", help="Only each suite's quick shapes.")] = False,
    slow: options.Slow = False,
    trust: options.Trust = False,
    impls: options.Impls = None,
    shapes: options.Shapes = None,
    shape_files: Annotated[
        list[Path] | None,
        Option("--shapes", metavar="FILE", help="A table or JSON of shapes. Repeatable."),
    ] = None,
    models: options.Models = None,
    tp_sizes: options.TpSizes = None,
    ep_sizes: options.EpSizes = None,
    ms: options.Tokens = None,
    settings: options.Settings = None,
    kernels: options.Kernels = None,
    matrix: options.OwnMatrix = None,
    device: options.DeviceChoice = "cuda",
) -> Selection:
    from narrowbench.matrix.catalog.inputs.shape_files import read_shapes
    from narrowbench.matrix.catalog.inputs.shape_text import parse_shape

    typed = list(map(parse_shape, shapes or []))
    return Selection(
        device=device,
        suites=suites or [],
        impls=impls or [],
        shapes=typed + [x for file in shape_files or [] for x in read_shapes(file.expanduser())],
        models=models or [],
        tp_sizes=tp_sizes or [],
        ep_sizes=ep_sizes or [],
        ms=ms or [],
        settings=settings or [],
        kernels=kernels or [],
        matrix=matrix,
        quick=quick,
        with_slow=slow,
        trusts_resumed=trust,
    )


def _token_option(least: int, words: str) -> Any:
    def parse(text: str | int) -> int:
        found = re.fullmatch(r"([0-9]{1,9})([kK]?)", str(text))
        if not found:
            raise BadParameter(f"{text!r} is not a number of tokens, such as 500 or 32k.")
        if not least <= (tokens := int(found[1]) * _TOKEN_UNITS[found[2]]) <= _MOST_TOKENS:
            raise BadParameter(f"{text} is not from {least} to {_MOST_TOKENS}.")
        return tokens

    return Option(metavar="N", parser=parse, help=f"{words} 32k is 32000, and 32K is 32768.")


def traffic_options(
    prompt_tokens: Annotated[int, _token_option(1, "Of a usual request.")] = Traffic.prompt_tokens,
    output_tokens: Annotated[int, _token_option(2, "Of its answer.")] = Traffic.output_tokens,
    users: Annotated[
        options.Sizes,
        Option(metavar="N...", min=1, max=_MOST_USERS, help="Requests at once. Default: 1 16 128."),
    ] = None,
) -> Traffic:
    counts = sorted(set(users or Traffic().users))
    return Traffic(prompt_tokens=prompt_tokens, output_tokens=output_tokens, users=counts)


def execution_options(
    out: options.Out = None,
    resume: options.Resume = False,
    runner: options.RunnerChoice = "auto",
    python: options.Pythons = None,
    gpu: options.Gpu = None,
    timeout: options.Timeout = 900,
    jobs: options.Jobs = None,
    seed: options.Seed = None,
    verbose: options.Verbose = False,
) -> ExecutionOptions:
    found = ExecutionOptions(
        out=out and out.expanduser(),
        resume=resume,
        runner=runner,
        pythons=python or [],
        gpu=gpu,
        timeout_s=timeout,
        jobs=jobs,
        verbose=verbose,
    )
    return found if seed is None else replace(found, seed=seed)


def slurm_options(
    slurm: Annotated[
        bool, Option("--slurm", help="Submit it to Slurm. Each --slurm-* option implies this.")
    ] = False,
    slurm_jobs: Annotated[
        int | None, Option(metavar="N", min=1, max=1000, help="One GPU each. Default: 1.")
    ] = None,
    slurm_partition: options.SlurmName = None,
    slurm_account: options.SlurmName = None,
    slurm_gpu_type: options.SlurmGpuType = None,
    slurm_time: options.SlurmTime = None,
    slurm_option: options.SlurmOptions = None,
) -> "Cluster | None":
    settings: dict[str, Any] = {
        "jobs": slurm_jobs,
        "partition": slurm_partition,
        "account": slurm_account,
        "gpu_type": slurm_gpu_type,
        "time_limit": slurm_time,
        "options": slurm_option or None,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    if not (slurm or given):
        return None
    from narrowbench.matrix.execution.slurm import Cluster

    return Cluster(**given)
