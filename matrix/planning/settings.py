"""`--set FIELD=VALUE`: the variants of each shape."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from narrowbench.harness.records.cases import Case
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs import tensor_files
from narrowbench.matrix.catalog.inputs.routing_files import Routings
from narrowbench.matrix.catalog.inputs.tensor_files import StoredTensor
from narrowbench.matrix.catalog.suites import Suite


@dataclass(frozen=True)
class Settings:
    values: dict[str, list[int | str]] = field(default_factory=dict)
    tensors: list[StoredTensor] = field(default_factory=list)
    routings: Routings = field(default_factory=Routings)


@dataclass(frozen=True)
class Variant:
    fields: Case
    only_impl: str | None = None
    only_ops: list[str] | None = None


def parse_settings(texts: list[str], suites: Iterable[Suite]) -> Settings:
    allowed: dict[str, list[int | str]] = {}
    for suite in suites:
        for name, values in suite.fields.items():
            every = [*allowed.get(name, []), *values, *suite.aliases.get(name, {})]
            allowed[name] = list(dict.fromkeys(every))
    settings = Settings()
    for text in texts:
        name, equals, given = (part.strip() for part in text.partition("="))
        name = name.lower().replace("-", "_")
        if not equals:
            raise UsageError(f"--set {text!r} is not FIELD=VALUE, such as scales=pow2")
        if name not in allowed:
            raise UsageError(f"--set: unknown field {name!r}; choose from {', '.join(allowed)}")
        chosen = settings.values.setdefault(name, [])
        if name == "inputs":
            for part in tensor_files.split_inputs(given):
                if tensor_files.SUFFIX in part.lower():
                    settings.tensors.extend(tensor_files.select(part))
                else:
                    chosen.append(_value(name, part, allowed[name]))
        elif name == "routing":
            chosen += [settings.routings.named(part.strip()) for part in given.split(",")]
        else:
            chosen += [_value(name, part.strip(), allowed[name]) for part in given.split(",")]
    tensor_files.require_distinct(settings.tensors)
    return settings


def _value(name: str, text: str, allowed: list[int | str]) -> int | str:
    if isinstance(allowed[0], int):
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text) and (text, allowed[0]) != ("0", 0):
            raise UsageError(f"--set: {name} must be a positive whole number, not {text!r}")
        return int(text)
    if text.lower() not in allowed:
        files = f", or a {tensor_files.SUFFIX} file" if name == "inputs" else ""
        choices = ", ".join(map(str, allowed))
        raise UsageError(f"--set: {name} cannot be {text!r}; choose from {choices}{files}")
    return text.lower()


def variants_of(suite: Suite, values: dict[str, list[int | str]]) -> list[Variant]:
    """Give a suite's variants for these values.

    A value that only other suites have gives this one no variant.
    """
    operation, choices = suite.operation, []
    for name, needed in operation.optional.items():
        if set(values.get(name, ())) - {operation.fields[name][0]}:
            values = {**{key: [value] for key, value in needed.items()}, **values}
    for name, allowed in suite.fields.items():
        aliases = suite.aliases.get(name, {})
        choices.append(
            [
                (alias.value, alias.impl) if (alias := aliases.get(str(value))) else (value, None)
                for value in values.get(name, suite.defaults.get(name, allowed[:1]))
                if isinstance(value, int) or name == "routing" or value in (*allowed, *aliases)
            ]
        )
    variants = []
    for combination in itertools.product(*choices):
        given = {name: value for name, (value, _) in zip(suite.fields, combination, strict=True)}
        if (fields := operation.normalised(given)) is not None:
            variants.append(Variant(fields, next((impl for _, impl in combination if impl), None)))
    return variants
