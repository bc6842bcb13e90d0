"""Turn a user's selection into the list of cells to measure."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from narrowbench.harness.records.cases import (
    Case,
    Shape,
    fields_text,
    parts_of,
    shape_form,
    shape_text,
)
from narrowbench.harness.records.cells import Cell, Device
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.results import MOST_MEASUREMENTS
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.catalog.inputs.shape_text import fits
from narrowbench.matrix.catalog.inputs.tensor_files import StoredTensor
from narrowbench.matrix.catalog.suites import Suite, YardstickSpec
from narrowbench.matrix.planning.model_layers import cautions
from narrowbench.matrix.planning.rounds import require_within_limit
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.planning.settings import Settings, Variant, parse_settings, variants_of
from narrowbench.matrix.planning.shapes import Shaped, shapes_of, tensor_shapes

CEILINGS = "ceilings"


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    tensors: list[StoredTensor]  # The user's own, which some cases name.
    files: dict[str, bytes]  # The user's counts of tokens for each expert.
    slow_left_out: list[str]


def make_plan(
    matrix: Matrix, suites: dict[str, Suite], envs: list[Environment], selection: Selection
) -> Plan:
    """Order cells by environment and then by case, so that rivals share their inputs."""
    known, suites = suites, _chosen_suites(matrix, suites, envs, selection.suites)
    settings = parse_settings(selection.settings, suites.values())
    _require_coherent(selection, settings, suites)
    for caution in cautions(known, selection):  # They may be why no case is left.
        terminal.warn(caution)
    cells: list[Cell] = []
    slow: list[Cell] = []
    for name, suite in suites.items():
        cases = _cases(suite, selection, settings)
        if not cases and selection.suites and settings.tensors and suite.operation.tensor_shapes:
            raise UsageError(
                f"--set inputs: {name} takes none of that file's tensors. "
                "examples/capture_attention.py saves a model's in the form that it needs."
            )
        if not cases and selection.suites:
            is_default_model = selection.tp_sizes and not selection.models and suite.m
            hint = "; --tp-sizes divides a model's layers, so name one with --models"
            raise UsageError(
                f"{name} has no such case: {_what_it_takes(suite)}{hint * bool(is_default_model)}"
            )
        every = (
            cell
            for env in envs
            for cell in _contenders(matrix, name, suite, cases, env)
            if _is_wanted(matrix, cell, selection)
        )
        contenders = list(itertools.islice(every, MOST_MEASUREMENTS + 1))
        require_within_limit(len(cells) + len(contenders))
        slow += (cell for cell in contenders if _is_too_slow(matrix, cell, selection))
        contenders = [cell for cell in contenders if not _is_too_slow(matrix, cell, selection)]
        # Every environment has torch, but one measurement of a yardstick is enough.
        hosts = [env.name for env in envs if env.vendor == "torch"] + [c.env for c in contenders]
        cells += contenders
        for yardstick in suite.yardsticks if contenders else ():
            sites = _sites(matrix, yardstick, envs, hosts[0])
            cells += _yardsticks(name, yardstick, cases, sites)
    if not cells:
        raise UsageError(f"these options leave no case for {', '.join(env.name for env in envs)}")

    if max(selection.ep_sizes, default=1) > 1 and not any("ep_size" in c.case for c in cells):
        raise UsageError("--ep-sizes divides a layer of experts, and these options leave none")

    impls = {cell.impl for cell in cells}
    _require_whole_names(matrix, suites, envs, selection.impls, impls)
    slow_impls = sorted({cell.impl for cell in slow})
    for glob in selection.impls:
        if not any(matches(x, [glob]) for x in impls) and any(
            matches(x, [glob]) for x in slow_impls
        ):
            raise UsageError(f"--impl {glob!r} is slow to compile, so add --slow")
    require_matches(selection.impls, impls)
    cells = [cell for cell in cells if matches(cell.impl, selection.impls or ["*"])]
    ordered = []
    for env in envs:
        if own := [cell for cell in cells if cell.env == env.name]:
            ordered += ceilings_for(matrix, own, selection.device) + own
    return Plan(
        list({cell.key: cell for cell in ordered}.values()),
        settings.tensors,
        settings.routings.files,
        sorted({f"{x.suite} {x.impl}" for x in slow if matches(x.impl, selection.impls or ["*"])}),
    )


def _chosen_suites(
    matrix: Matrix, suites: dict[str, Suite], envs: list[Environment], names: list[str]
) -> dict[str, Suite]:
    runnable = matrix.runnable(suites, envs)
    for name in names:
        if name not in suites:
            raise UsageError(f"unknown suite {name!r}; choose from {', '.join(suites)}")
        if name not in runnable:
            chosen = ", ".join(env.name for env in envs)
            raise UsageError(f"{chosen} cannot run {name}, only {', '.join(runnable)}")
    usual = [name for name in runnable if not suites[name].on_request]
    return {name: suites[name] for name in names or usual}


def _require_coherent(selection: Selection, settings: Settings, suites: dict[str, Suite]) -> None:
    """Refuse an option that would be ignored."""
    from_models = selection.models or selection.tp_sizes
    for shape in selection.shapes:
        if not any(fits(shape, suite.operation) for suite in suites.values()):
            forms = [
                f"{name}, which takes {shape_form(suite.operation.axes)}"
                + _misfit(shape, suite) * (len(suites) == 1)
                for name, suite in suites.items()
            ]
            raise UsageError(f"the shape {shape_text(shape)} does not fit {', or '.join(forms)}")
    if settings.tensors and not settings.values["inputs"] and (selection.shapes or from_models):
        raise UsageError("a safetensors file gives its own shapes; leave out --shape and --models")
    if selection.ep_sizes and "ep_size" in settings.values:
        raise UsageError("--ep-sizes contradicts --set ep_size")
    if selection.ms and selection.shapes and not (from_models or settings.tensors):
        raise UsageError("--m contradicts --shape, which gives its own M")


def _misfit(shape: Shape, suite: Suite) -> str:
    axes = suite.operation.axes
    lacking, extra = [x for x in axes if x not in shape], [x for x in shape if x not in axes]
    faults = (("It lacks", lacking), ("There is no axis", extra))
    return "".join(f". {words} {', '.join(names)}" for words, names in faults if names)


def _what_it_takes(suite: Suite) -> str:
    fields = " ".join(f"{name}={','.join(map(str, v))}" for name, v in suite.fields.items())
    no_models = "" if suite.m or suite.steps else "no --models or --m, "
    needs = "".join(
        f"; {name} needs {' '.join(fields_text(needed.items()))}"
        for name, needed in suite.operation.optional.items()
        if needed
    )
    return f"it takes {shape_form(suite.operation.axes)} shapes, {no_models}and {fields}{needs}"


def _cases(suite: Suite, selection: Selection, settings: Settings) -> list[Variant]:
    """Give variants whose fields include the shape."""
    shapes: dict[str, list[Shaped]] = {}
    for item in shapes_of(suite, selection):
        shapes.setdefault(repr(item.implied), []).append(item)
    generated: list[Variant] = []
    for alike in shapes.values():
        variants = variants_of(suite, alike[0].implied | settings.values)
        require_within_limit(len(generated) + len(alike) * len(variants))
        generated += [
            Variant(
                {**item.shape, **variant.fields}, variant.only_impl or item.only_impl, item.only_ops
            )
            for variant in variants
            for item in alike
        ]
    for variant in generated:
        if suite.operation.flaw and (why := suite.operation.flaw(variant.fields)):
            raise UsageError(f"{parts_of(suite.operation.name, variant.fields).shape}: {why}")
    generated = settings.routings.fitting(generated, lambda variant: variant.fields)
    # The file's name takes the place of the default for `inputs`.
    values = {name: chosen for name, chosen in settings.values.items() if name != "inputs"}
    return generated + [
        Variant({**shape, **variant.fields, **tensor.fields}, variant.only_impl)
        for variant in variants_of(suite, values)
        for tensor in settings.tensors
        for shape in tensor_shapes(suite, selection, tensor)
    ]


def _contenders(
    matrix: Matrix, name: str, suite: Suite, cases: list[Variant], env: Environment
) -> Iterator[Cell]:
    for op in suite.ops:
        table, operation = matrix.implementations[op], describe(op)
        for variant in (case for case in cases if op in (case.only_ops or suite.ops)):
            case = _narrowed(variant.fields, op, operation.choices)
            for impl in env.implementations:
                is_chosen = impl in table and fnmatchcase(impl, variant.only_impl or "*")
                if is_chosen and table[impl].takes(case, operation):
                    yield Cell(env=env.name, suite=name, op=op, case=case, impl=impl)


def _is_wanted(matrix: Matrix, cell: Cell, selection: Selection) -> bool:
    is_requested = selection.with_those_on_request or cell.impl in selection.impls
    return is_requested or not matrix.implementations[cell.op][cell.impl].on_request


def _is_too_slow(matrix: Matrix, cell: Cell, selection: Selection) -> bool:
    is_requested = selection.with_slow or cell.impl in selection.impls
    return matrix.implementations[cell.op][cell.impl].is_slow and not is_requested


def _require_whole_names(
    matrix: Matrix,
    suites: dict[str, Suite],
    envs: list[Environment],
    globs: list[str],
    planned: set[str],
) -> None:
    on_request = {
        impl
        for suite in suites.values()
        for op in suite.ops
        for impl, entry in matrix.implementations[op].items()
        if entry.on_request and any(impl in env.implementations for env in envs)
    }
    for glob in (glob for glob in globs if glob not in on_request):
        names = sorted(impl for impl in on_request if fnmatchcase(impl, glob))
        if names and not any(fnmatchcase(impl, glob) for impl in planned):
            raise UsageError(
                f"--impl {glob!r} matches only those that need their whole name: {', '.join(names)}"
            )


def _narrowed(case: Case, op: str, fields: Iterable[str]) -> Case:
    kept = {*describe(op).axes, "tensor", *fields}
    return {name: value for name, value in case.items() if name in kept}


def _sites(
    matrix: Matrix, yardstick: YardstickSpec, envs: list[Environment], host: str
) -> list[tuple[str, str]]:
    """Give each environment that measures a yardstick, with the implementation."""
    if not yardstick.in_each:
        return [(host, yardstick.impl)]
    impls = [
        impl for impl in matrix.implementations[yardstick.op] if matches(impl, [yardstick.impl])
    ]
    return [(env.name, impl) for env in envs for impl in impls if impl in env.implementations]


def _yardsticks(
    name: str, yardstick: YardstickSpec, cases: list[Variant], sites: list[tuple[str, str]]
) -> list[Cell]:
    return [
        Cell(
            env=env,
            suite=name,
            op=yardstick.op,
            case=_yardstick_case(yardstick, variant.fields),
            impl=impl,
            role="yardstick",
        )
        for env, impl in sites
        for variant in cases
        if not yardstick.in_each or fnmatchcase(impl, variant.only_impl or "*")
    ]


def _yardstick_case(yardstick: YardstickSpec, case: Case) -> Case:
    """Give the fields that it shares with a case. It has one dtype, which stands for either."""
    own = describe(yardstick.op).fields.get("dtype", ())
    shared = [name for name in yardstick.fields if name != "dtype" or case.get(name) in own]
    return _narrowed(case, yardstick.op, shared)


def ceilings_for(matrix: Matrix, cells: list[Cell], device: Device) -> list[Cell]:
    ops = {cell.op for cell in cells}
    return [
        Cell(
            env=cells[0].env,
            suite=CEILINGS,
            op=ceiling.op,
            case={**ceiling.shapes[device]},
            impl=ceiling.impl,
            role="ceiling",
        )
        for ceiling in matrix.ceilings
        if device in ceiling.shapes and (ceiling.op in ops or not ceiling.only_if_planned)
    ]


def matches(impl: str, globs: list[str]) -> bool:
    return any(fnmatchcase(impl, glob) for glob in globs)


def require_matches(globs: list[str], impls: set[str]) -> None:
    for glob in globs:
        if not any(fnmatchcase(impl, glob) for impl in impls):
            raise UsageError(f"--impl {glob!r} matches none of {', '.join(sorted(impls))}")
