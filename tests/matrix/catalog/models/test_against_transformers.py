"""The layers that are read are those of the same model on the meta device."""

import dataclasses
import gc
import json
import random
import re
from collections import Counter

import pytest

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models.layers import Checkpoint
from tests.matrix.catalog.models.configs import FAMILIES
from tests.support import ROOT

pytestmark = pytest.mark.slow
TABLE = ROOT / "matrix/catalog/models/architectures.json"
TYPES = list(json.loads(TABLE.read_text())["types"])
# Fields of other families, which a config may carry although its own code ignores them.
STRAY = {"num_key_value_heads": 2, "head_dim": 96, "intermediate_size": 1536, "v_head_dim": 96}
STRAY |= {"multi_query": True, "attn_output_gate": True, "n_shared_experts": 2}


@pytest.fixture(scope="module")
def built():
    """Importing transformers takes seconds, which the quick tier should not pay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        from tests.support import transformers_models

        gc.freeze()
        yield transformers_models


def read(fields):
    return Checkpoint("net", "config.json", fields).on_one_gpu()


def read_or_none(fields):
    try:
        return read(fields)
    except UsageError:
        return None


@pytest.mark.parametrize("fields", FAMILIES.values(), ids=FAMILIES)
def test_each_family_has_the_weights_that_transformers_builds(built, fields):
    assert built.differences(read(fields), built.block_weights(fields)) == {}


@pytest.mark.usefixtures("built")
def test_the_table_is_current_and_every_other_causal_type_is_refused_by_name():
    from tests.support import architecture_table

    assert TABLE.read_text() == architecture_table.text()
    known = {*TYPES, *json.loads(TABLE.read_text())["decoders"]}
    assert len(known & architecture_table.CAUSAL.keys()) >= 120
    for kind in architecture_table.CAUSAL.keys() - known:
        with pytest.raises(UsageError, match=f"model_type '{kind}' is not one"):
            read({"model_type": kind})


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_read_rightly_and_any_of_its_modules_can_be_ignored(built, kind):
    least = built.least_config(kind)
    model, saved = built.build(least), built.saved_config(least)
    for share in filter(None, [read_or_none(least), read(saved)]):
        assert built.differences(share, built.matrices(model)) == {}
    for tensors in (None, built.stored_weights(model)):
        for chosen in one_module_in_each_block(built, built.matrices(model, tensors)):
            ignore = [name.removesuffix(".weight") for name in chosen]
            share = read(saved | {"quantization_config": {"quant_method": "fp8", "ignore": ignore}})
            assert unquantised(share) == ignored(built, share, chosen), ignore[:40]


def one_module_in_each_block(built, matrices):
    """Give sets of matrices which between them have each module once."""
    by_module = {}
    for name, shape in matrices.items():
        _, index, rest = built.IN_BLOCK.match(name).groups()
        blocks = by_module.setdefault(re.sub(r"\.\d+\.", ".", rest), {})
        blocks.setdefault(index, {})[name] = shape
    while by_module:
        chosen = {}
        for module, blocks in list(by_module.items()):
            if free := next((index for index in blocks if index not in chosen), None):
                chosen[free] = by_module.pop(module)[free]
        yield {name: shape for own in chosen.values() for name, shape in own.items()}


def unquantised(share):
    """Count the rows in BF16 for each K, and the blocks with experts in BF16."""
    rows = Counter()
    for layer in (layer for layer in share.layers if "bf16" in layer.format):
        rows[layer.k if layer.kind == "dense" else "experts"] += layer.count * (
            layer.n if layer.kind == "dense" else 1
        )
    return rows


def ignored(built, share, matrices):
    rows, with_experts = Counter(), set()
    for name, shape in built.kept(share, matrices).items():
        if len(shape) == 3 or re.search(r"\.experts\.\d", name):
            with_experts.add(built.IN_BLOCK.match(name)[2])
        else:
            rows[shape[1]] += shape[0]
    return rows + Counter(experts=len(with_experts))


def changes(saved, declared):
    """Give configs' fields with other values, one at a time."""
    yield from STRAY.items()
    for field in declared:
        value = saved.get(field.name, field.default)
        if re.search(r"token_id|vocab|position|use_cache|return_dict|output_hidden", field.name):
            continue
        if field.name == "attention_k_eq_v":  # Servers load that weight twice.
            continue
        if isinstance(value, bool) or (value is None and "bool" in str(field.type)):
            yield field.name, not value
        elif isinstance(value, int):
            yield from ((field.name, other) for other in {2 * value or 2, 0} - {value})
        elif value is None and "int" in str(field.type):
            yield field.name, 256
        elif isinstance(value, float) and re.search("ratio|factor|mult|expand", field.name):
            yield field.name, 2 * value
        elif isinstance(value, str) and "act" in field.name:
            yield field.name, "relu2" if value == "silu" else "silu"


def misread_fields(built, kind):
    least = built.least_config(kind)
    declared = dataclasses.fields(built.CONFIG_MAPPING[kind])
    for name, value in changes(built.saved_config(least), declared):
        fields = least | {name: value}
        try:
            weights, saved = built.block_weights(fields), built.saved_config(fields)
        except Exception:  # The value does not fit the others.
            continue
        empty = [module for module, shape in weights.items() if 0 in shape]
        if any("share" not in module for module in empty):  # No such model runs.
            continue
        shares = filter(None, map(read_or_none, (fields, saved)))
        if any(built.differences(share, weights) for share in shares):
            yield name, value


@pytest.mark.parametrize(
    "kind", ["gpt2", "stablelm", "granitemoehybrid", *random.Random(0).sample(TYPES, 4)]
)
def test_no_field_makes_a_type_misread(built, kind):
    assert list(misread_fields(built, kind)) == []


def test_attention_has_the_caches_and_windows_that_transformers_gives_it(built):
    compared = 0
    for kind in TYPES:
        fields = built.least_config(kind)
        share = read_or_none(built.saved_config(fields))
        assert not (share and "no layer_types" in str(share.attention_left_out)), kind
        if share and share.attention and not share.attention_left_out:
            ours = Counter()
            for layer in share.attention:
                ours[layer.window] += layer.count * layer.has_own_cache
            assert +ours == built.cache_windows(fields), kind
            compared += 1
    assert compared >= 100
