"""Which format each module of a checkpoint is stored in."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from narrowbench.matrix.catalog.checkpoints import schemes
from narrowbench.matrix.catalog.checkpoints.config import Config, Fields
from narrowbench.matrix.catalog.checkpoints.module_names import Patterns, Spelling
from narrowbench.matrix.catalog.checkpoints.schemes import BF16, Scheme

SIDE_FILE = "hf_quant_config.json"
_SKIPPED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_EVERY, _EXPERTS = ["*"], ["experts"]
# compressed-tensors may name a module's class.
_CLASSES = {
    "Linear": _EVERY,
    "FusedMoE": [r"re:.*\.experts\."],
    "RoutedExperts": [r"re:.*\.experts\."],
}

Rule = tuple[list[str], Scheme]


def stated_in(chain: list[Fields]) -> Any:
    keys = ("quantization_config", "compression_config")
    return next((fields[key] for fields in chain for key in keys if fields.get(key)), None)


class Quantisation:
    """The first rule that names a module gives its format."""

    def __init__(self, fields: Config, decoder: Config) -> None:
        if isinstance(fields.get("quantization"), dict):
            fields = fields.table("quantization")
        rules = list(_rules(fields, decoder)) if fields.given else []
        # compressed-tensors lists a parent even when its children are quantised.
        covers = _method(fields) != "compressed-tensors"
        self._spelling = Spelling(pattern for patterns, _ in rules for pattern in patterns)
        self._rules = [
            (Patterns(patterns, fields.place, covers_children=covers), scheme)
            for patterns, scheme in rules
        ]

    def scheme(self, index: int, parent: str, module: str) -> Scheme:
        names = self._spelling.names(index, parent, module)
        return next((scheme for patterns, scheme in self._rules if patterns.match(names)), BF16)


def _method(fields: Config) -> str:
    method = str(fields.get("quant_method") or "").lower().replace("_", "-")
    return (
        "modelopt"
        if method.startswith("modelopt") or (not method and fields.get("quant_algo"))
        else method
    )


def _rules(fields: Config, decoder: Config) -> Iterator[Rule]:
    method = _method(fields)
    skipped = [name for key in _SKIPPED for name in _texts(fields, key)]
    if method == "modelopt":
        yield skipped, BF16
        yield from _modelopt(fields)
    elif method == "fp8":
        # modelopt may have converted the experts again. Its `ignore` is what it left in FP8.
        converted = list(_by_module(fields))
        yield from converted
        yield (
            [name for name in skipped if not (converted and name in _texts(fields, "ignore"))],
            BF16,
        )
        if decoder.get("expert_dtype") == "fp4":
            yield _EXPERTS, Scheme("mxfp4")
        yield _EVERY, schemes.of_fp8(fields)
    else:
        yield skipped, BF16
        yield from _others(method, fields)


def _others(method: str, fields: Config) -> Iterator[Rule]:
    if method == "compressed-tensors":
        yield from _groups(fields)
    elif method == "mxfp4":
        yield _EXPERTS, Scheme("mxfp4")
    elif method == "awq":
        yield (
            _EVERY,
            schemes.of_integers(fields, has_zero_points=fields.get("zero_point") is not False),
        )
    elif method == "gptq":
        yield from _gptq(fields)
    elif method in ("fbgemm-fp8", "w8a8-fp8"):
        yield _EVERY, Scheme("fp8-channel")
    elif method == "w8a8-int8":
        yield _EVERY, Scheme("int8-channel")
    elif method:
        yield _EVERY, Scheme(method[:40])
    elif "quant_algo" not in fields.given:  # It is null where only the KV cache is quantised.
        raise fields.guess("it has neither quant_method nor quant_algo")


def _modelopt(fields: Config) -> Iterator[Rule]:
    if fields.get("quant_algo") == "MIXED_PRECISION":
        if not (rules := list(_by_module(fields)) or list(_groups(fields))):
            raise fields.guess("MIXED_PRECISION has no quantized_layers")
        yield from rules
    elif fields.get("quant_algo"):
        yield _EVERY, schemes.of_modelopt(fields)
    else:
        yield from _groups(fields)


def _by_module(fields: Config) -> Iterator[Rule]:
    modules, named = fields.table("quantized_layers"), defaultdict(list)
    for name in modules.given:
        named[schemes.of_modelopt(modules.table(name))].append(name)
    return ((names, scheme) for scheme, names in named.items())


def _groups(fields: Config) -> Iterator[Rule]:
    """A group that names a module comes before one that names its class."""
    groups = fields.table("config_groups")
    found = [
        (_texts(group, "targets") or ["Linear"], schemes.of_group(group))
        for group in map(groups.table, groups.given)
    ]
    yield from (
        ([name for name in names if name not in _CLASSES], scheme) for names, scheme in found
    )
    for kind, patterns in reversed(_CLASSES.items()):
        yield from ((patterns, scheme) for names, scheme in found if kind in names)


def _gptq(fields: Config) -> Iterator[Rule]:
    def scheme(own: Config) -> Scheme:
        return schemes.of_integers(own, has_zero_points=own.get("sym") is False)

    dynamic = fields.table("dynamic")
    for key in dynamic.given:
        own = BF16 if key.startswith("-:") else scheme(fields.overridden(dynamic.table(key).given))
        yield ["re:" + key.removeprefix("-:").removeprefix("+:")], own
    chosen = fields.listed("modules_in_block_to_quantize") or []
    names = [str(name) for step in chosen for name in (step if isinstance(step, list) else [step])]
    yield names or _EVERY, scheme(fields)


def _texts(fields: Config, key: str) -> list[str]:
    return list(map(str, fields.listed(key) or []))
