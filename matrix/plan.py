"""Turn a user's selection into the list of cells to measure."""

import itertools
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from harness.records.cells import Case, Cell, Device
from matrix.config import Environment, Matrix, Suite
from matrix.errors import UsageError

CEILINGS = "ceilings"
# Kernels take each dimension as a 32-bit integer.
_MAX_DIMENSION = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Selection:
    device: Device = "cuda"
    suites: list[str] = field(default_factory=list)
    impls: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    quick: bool = False


def make_plan(
    matrix: Matrix, suites: dict[str, Suite], envs: list[Environment], selection: Selection
) -> list[Cell]:
    """Order cells by environment and then by case, so that rivals share their inputs."""
    suites = _chosen_suites(suites, selection.suites)
    settings = _parse_settings(selection.settings, suites)
    by_env: dict[str, list[Cell]] = {env.name: [] for env in envs}
    for name, suite in suites.items():
        cases = _cases(name, suite, selection, settings)
        for env in envs:
            impls = [i for i in env.implementations if i in matrix.implementations[suite.op]]
            by_env[env.name] += [
                Cell(env=env.name, suite=name, op=suite.op, case=case, impl=impl)
                for case, impl in itertools.product(cases, impls)
            ]
        # Every environment has torch, but one measurement of a yardstick is enough.
        host = next((env for env in envs if env.vendor == "torch"), envs[0])
        by_env[host.name] += _yardsticks(name, suite, cases, host.name)

    _require_matches(selection.impls, {cell.impl for cells in by_env.values() for cell in cells})
    plan = []
    for env_name, cells in by_env.items():
        if wanted := [cell for cell in cells if _matches(cell.impl, selection.impls or ["*"])]:
            plan += _ceilings(matrix, env_name, selection.device) + wanted
    return list({cell.key: cell for cell in plan}.values())


def parse_shape(text: str) -> Case:
    parts = re.split(r"\s*[xX\u00d7]\s*", text.strip())
    if len(parts) not in (2, 3) or not all(re.fullmatch(r"[0-9]{1,20}", part) for part in parts):
        raise UsageError(f"--shape {text!r} is not MxNxK or MxK, such as 64x7168x2048")
    sizes = [int(part) for part in parts]
    if not all(0 < size <= _MAX_DIMENSION for size in sizes):
        raise UsageError(f"--shape {text!r}: each size must be from 1 to {_MAX_DIMENSION}")
    return dict(zip("mnk" if len(sizes) == 3 else "mk", sizes, strict=True))


def _chosen_suites(suites: dict[str, Suite], names: list[str]) -> dict[str, Suite]:
    for name in names:
        if name not in suites:
            raise UsageError(f"unknown suite {name!r}; choose from {', '.join(suites)}")
    return {name: suites[name] for name in names or suites}


def _parse_settings(texts: list[str], suites: dict[str, Suite]) -> dict[str, list[str]]:
    allowed: dict[str, list[str]] = {}
    for suite in suites.values():
        for name, values in suite.fields.items():
            allowed[name] = list(dict.fromkeys([*allowed.get(name, []), *values]))
    settings: dict[str, list[str]] = {}
    for text in texts:
        name, equals, given = (part.strip() for part in text.lower().partition("="))
        if not equals:
            raise UsageError(f"--set {text!r} is not FIELD=VALUE, such as scales=pow2")
        if name not in allowed:
            raise UsageError(f"--set: unknown field {name!r}; choose from {', '.join(allowed)}")
        for value in map(str.strip, given.split(",")):
            if value not in allowed[name]:
                choices = ", ".join(allowed[name])
                raise UsageError(f"--set: {name} cannot be {value!r}; choose from {choices}")
            settings.setdefault(name, []).append(value)
    return settings


def _cases(
    name: str, suite: Suite, selection: Selection, settings: dict[str, list[str]]
) -> list[Case]:
    built_in = suite.quick_shapes if selection.quick else suite.shapes
    texts = selection.shapes or (suite.cpu_shapes if selection.device == "cpu" else built_in)
    shapes, dimensions = [parse_shape(text) for text in texts], list(parse_shape(suite.shapes[0]))
    for text, shape in zip(texts, shapes, strict=True):
        if list(shape) != dimensions:
            form = "x".join(dimension.upper() for dimension in dimensions)
            raise UsageError(f"--shape {text!r} does not fit {name}, which takes {form}")
    choices = [settings.get(key, values[:1]) for key, values in suite.fields.items()]
    return [
        shape | dict(zip(suite.fields, variant, strict=True))
        for variant in itertools.product(*choices)
        for shape in shapes
    ]


def _yardsticks(name: str, suite: Suite, cases: list[Case], env: str) -> list[Cell]:
    return [
        Cell(
            env=env,
            suite=name,
            op=yardstick.op,
            case={
                key: value
                for key, value in case.items()
                if key in yardstick.fields or key not in suite.fields
            },
            impl=yardstick.impl,
            role="yardstick",
        )
        for yardstick, case in itertools.product(suite.yardsticks, cases)
    ]


def _ceilings(matrix: Matrix, env: str, device: Device) -> list[Cell]:
    return [
        Cell(
            env=env,
            suite=CEILINGS,
            op=ceiling.op,
            case=parse_shape(ceiling.shapes[device]),
            impl=ceiling.impl,
            role="ceiling",
        )
        for ceiling in matrix.ceilings
        if device in ceiling.shapes
    ]


def _matches(impl: str, globs: list[str]) -> bool:
    return any(fnmatchcase(impl, glob) for glob in globs)


def _require_matches(globs: list[str], impls: set[str]) -> None:
    for glob in globs:
        if not any(fnmatchcase(impl, glob) for impl in impls):
            raise UsageError(f"--impl {glob!r} matches none of {', '.join(sorted(impls))}")
