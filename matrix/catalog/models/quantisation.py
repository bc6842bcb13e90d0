"""Which format each module of a checkpoint is stored in."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from narrowbench.matrix.catalog.models import schemes
from narrowbench.matrix.catalog.models.architectures import Architecture
from narrowbench.matrix.catalog.models.config import Config, Fields
from narrowbench.matrix.catalog.models.module_names import ModuleNames
from narrowbench.matrix.catalog.models.patterns import MOST_PATTERNS, Patterns
from narrowbench.matrix.catalog.models.schemes import BF16, QuantScheme

# What the engines read beside a config that states no format, with the method that each implies.
SIDE_FILES = {
    "hf_quant_config.json": None,
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "quant_model_description.json": "modelslim",
}
_SKIPPED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_SKIPPED_BY_BITSANDBYTES = "llm_int8_skip_modules"
_EVERY, _EXPERTS = ["*"], ["experts"]
# compressed-tensors may name a module's class.
_CLASSES = {
    "Linear": _EVERY,
    "FusedMoE": [r"re:.*\.experts\."],
    "RoutedExperts": [r"re:.*\.experts\."],
}

Rule = tuple[list[str], QuantScheme]


def stated_in(chain: list[Fields]) -> Any:
    keys = ("quantization_config", "compression_config")
    return next((fields[key] for fields in chain for key in keys if fields.get(key)), None)


def fields_of(chain: list[Fields], side_files: dict[str, Any], decoder: Config) -> Config:
    """Give the quantisation config, from wherever the checkpoint has it."""
    if any(isinstance(x := fields.get("quantization"), dict) and "bits" in x for fields in chain):
        raise decoder.error("its weights are in Apple's MLX format, which CUDA kernels do not read")
    if (stated := stated_in(chain)) or not side_files:
        fields = decoder.within(stated, "quantization_config")
    else:
        name, content = next(iter(side_files.items()))
        fields = decoder.within(content, name)
        if (implied := SIDE_FILES[name]) and not fields.get("quant_method"):
            is_awq = name == "quantize_config.json" and "zero_point" in fields.given
            fields = fields.overridden({"quant_method": "awq" if is_awq else implied})
    return fields.table("quantization") if isinstance(fields.get("quantization"), dict) else fields


class Quantisation:
    """The first rule that names a module gives its format."""

    def __init__(self, fields: Config, decoder: Config, architecture: Architecture) -> None:
        rules = list(_rules(fields, decoder)) if fields.given else []
        listed = [pattern for patterns, _ in rules for pattern in patterns]
        # compressed-tensors lists a parent even when its children are quantised.
        covers = method_of(fields) != "compressed-tensors"
        self._fields = fields
        self._names = ModuleNames(architecture, _within_limit(fields, listed))
        self._rules = [
            (Patterns(patterns, fields.place, covers_children=covers), scheme)
            for patterns, scheme in rules
        ]

    def of_dense(self, index: int, parent: str, module: str) -> QuantScheme:
        return self._scheme(self._names.of_dense(index, parent, module))

    def of_experts(self, index: int, parent: str, matrix: str, count: int) -> QuantScheme:
        """Give the format of one matrix, which must be the same in every expert."""
        first, *others = (
            self._scheme(self._names.of_expert(index, parent, matrix, expert))
            for expert in self._names.telling_experts(count)
        )
        if set(others) - {first}:
            raise self._fields.error(
                f"the experts of block {index} differ in format, and one kernel must run them all"
            )
        return first

    def require_understood(self, blocks: int, *, is_multimodal: bool) -> None:
        """Refuse a listed module that is not known. Call it once every block is read."""
        if name := self._names.unknown(blocks, is_multimodal=is_multimodal):
            raise self._fields.guess(f"it lists {name[:100]!r}, which is no known module's name")

    def _scheme(self, names: list[str]) -> QuantScheme:
        return next((scheme for patterns, scheme in self._rules if patterns.match(names)), BF16)


def _within_limit(fields: Config, names: list[str]) -> list[str]:
    if len(names) > MOST_PATTERNS:
        raise fields.error(f"it lists {len(names)} modules, and the limit is {MOST_PATTERNS}")
    return names


def method_of(fields: Config) -> str:
    method = str(fields.get("quant_method") or "").lower().replace("_", "-")
    return (
        "modelopt"
        if method.startswith("modelopt") or (not method and fields.get("quant_algo"))
        else method
    )


def _rules(fields: Config, decoder: Config) -> Iterator[Rule]:
    method = method_of(fields)
    skipped = [
        name for key in (*_SKIPPED, _SKIPPED_BY_BITSANDBYTES) for name in _texts(fields, key)
    ]
    if method == "awq":  # It matches any part of a name, but `gate` is meant for the router.
        skipped = [x if x.endswith("gate") or x.startswith("re:") else f"*{x}*" for x in skipped]
    if method == "modelopt":
        yield skipped, BF16
        yield from _modelopt(fields)
    elif method == "fp8":
        # modelopt may have converted the experts again. Its `ignore` is what it left in FP8.
        converted = list(_by_module(fields))
        yield from converted
        left_in_fp8 = set(_texts(fields, "ignore") if converted else ())
        yield [name for name in skipped if name not in left_in_fp8], BF16
        if decoder.get("expert_dtype") == "fp4":
            yield _EXPERTS, QuantScheme("mxfp4")
        yield _EVERY, schemes.of_fp8(fields)
    else:
        yield skipped, BF16
        yield from _others(method, fields)


def _others(method: str, fields: Config) -> Iterator[Rule]:
    if method == "compressed-tensors":
        yield from _groups(fields)
    elif method == "mxfp4":
        yield _EXPERTS, QuantScheme("mxfp4")
    elif method == "awq":
        zero_points = fields.get("zero_point") is not False
        scheme = schemes.of_integers(fields, "awq", zero_points=zero_points)
        # Its other versions pack the weights otherwise.
        version = str(fields.get("version") or "gemm").lower().rpartition(".")[2]
        yield _EVERY, scheme if version == "gemm" else QuantScheme(f"awq-{version[:20]}")
    elif method in ("auto-round", "inc"):
        yield from _auto_round(fields)
    elif method == "gptq":
        yield from _gptq(fields)
    elif method in ("fbgemm-fp8", "w8a8-fp8"):
        yield _EVERY, QuantScheme("fp8-channel")
    elif method == "w8a8-int8":
        yield _EVERY, QuantScheme("int8-channel")
    elif method:
        yield _EVERY, QuantScheme(method[:40])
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
    for name in _within_limit(fields, list(modules.given)):
        named[schemes.of_modelopt(modules.table(name))].append(name)
    return ((names, scheme) for scheme, names in named.items())


def _groups(fields: Config) -> Iterator[Rule]:
    """Give the rules of `config_groups`.

    A group that names a module comes before one that names its class.
    """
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
    def scheme(own: Config) -> QuantScheme:
        return schemes.of_integers(own, "gptq", zero_points=own.get("sym") is False)

    dynamic = fields.table("dynamic")
    for key in dynamic.given:
        own = BF16 if key.startswith("-:") else scheme(fields.overridden(dynamic.table(key).given))
        yield ["re:" + key.removeprefix("-:").removeprefix("+:")], own
    chosen = fields.listed("modules_in_block_to_quantize") or []
    names = [str(name) for step in chosen for name in (step if isinstance(step, list) else [step])]
    yield names or _EVERY, scheme(fields)


def _auto_round(fields: Config) -> Iterator[Rule]:
    """Give the rules of `extra_config`, whose keys are names or expressions, and then the rest."""
    extra, named = fields.table("extra_config"), defaultdict(list)
    for key in _within_limit(fields, list(extra.given)):
        scheme = schemes.of_auto_round(fields.overridden(extra.table(key).given))
        named[scheme].append(f"re:.*?(?:{key})" if re.search(r"[*+?^$()[\]{}|\\]", key) else key)
    yield from ((names, scheme) for scheme, names in named.items())
    blocks = fields.get("block_name_to_quantize") or fields.get("to_quant_block_names")
    names = re.findall(r"[\w.]+", str(blocks or ""))  # A list, or one text with commas.
    yield names or _EVERY, schemes.of_auto_round(fields)


def _texts(fields: Config, key: str) -> list[str]:
    return list(map(str, fields.listed(key) or []))
