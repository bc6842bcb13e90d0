"""`narrowbench layers`."""

import json
from dataclasses import asdict

from narrowbench.harness.records.cases import fields_text
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.attention_layers import AttentionLayer
from narrowbench.matrix.catalog.models.layers import Layer, ModelShard
from narrowbench.reports.tables.table import Table


def show_layers(
    text: str, tp_sizes: list[int], ep_sizes: list[int], form: str, *, with_attention: bool
) -> None:
    splits = lookup.splits(tp_sizes, ep_sizes)
    if form == "json" and len(splits) > 1:
        raise UsageError("--format json takes one TP size and one EP size")
    checkpoint = lookup.find_one(text).checkpoint
    shares = [checkpoint.on_one_gpu(*split) for split in splits]
    for share in (share for share in shares if share.unservable):
        terminal.warn(f"warning: {share.name} cannot be served so: {share.unservable}")
    if form == "json":
        attention = map(_attention_entry, shares[0].attention if with_attention else [])
        print(json.dumps([*map(_entry, shares[0].layers), *attention], indent=2))
        terminal.say(_left_out(shares[0]))
    else:
        tables = (table for share in shares for table in (_table(share), _attention_table(share)))
        terminal.show_tables([table for table in tables if table.rows])


def say_which_model(name: str, model: lookup.Model) -> None:
    """Say which built-in model a part of a name was taken for."""
    whole = model.checkpoint.name
    if not model.path and name.lower() not in (whole.lower(), whole.lower().rpartition("/")[2]):
        terminal.say(f"Taking {name} to mean {whole}. For another model, give its whole name.")


def _entry(layer: Layer) -> dict[str, object]:
    return {name: value for name, value in asdict(layer).items() if value}


def _table(share: ModelShard) -> Table:
    rows = [
        [
            layer.name,
            layer.kind,
            *map(str, (layer.n, layer.k, layer.count)),
            layer.format,
            _details(layer),
        ]
        for layer in share.layers
    ]
    title = f"{share.name}, TP {share.tp_size}{f', EP {share.ep_size}' * (share.ep_size > 1)}"
    headers = ["Layer", "Kind", "N", "K", "Count", "Format", "Details"]
    caption = f"One GPU's share of {share.blocks} blocks. {_left_out(share)}"
    return Table(title, headers, rows, (2, 3, 4), caption)


def _attention_entry(layer: AttentionLayer) -> dict[str, object]:
    named = {"name": layer.name, "kind": "attention", "format": "bf16", "count": layer.count}
    return {**named, **layer.sizes, **layer.fields, "token_bytes": layer.token_bytes()}


def _attention_table(share: ModelShard) -> Table:
    rows = [
        [
            layer.name,
            *map(str, (*layer.sizes.values(), layer.count, layer.token_bytes())),
            " ".join(fields_text(layer.fields.items())),
        ]
        for layer in share.attention
    ]
    headers = ["Layer", "Heads", "KV heads", "Head size", "Count", "Bytes a token, each", "Details"]
    full, windowed = (
        sum(x.count * x.token_bytes() for x in share.attention if bool(x.window) == has_window)
        / 1024
        for has_window in (False, True)
    )
    caption = f"In BF16, all layers' KV cache on one GPU takes {full:g} KiB for each token"
    caption += f", and {windowed:g} KiB more while it is inside the window." if windowed else "."
    return Table("Attention", headers, rows, (1, 2, 3, 4, 5), f"{caption} An FP8 cache takes half.")


def _details(layer: Layer) -> str:
    details = [
        layer.experts and f"{layer.experts} experts, top {layer.top_k}, {layer.activation}",
        layer.served_n > layer.n and f"padded to N = {layer.served_n}",
        layer.group_size and f"groups of {layer.group_size}",
        layer.scheme,
        layer.dtype and f"{layer.dtype.upper()} activations",
        layer.weight_only and "16-bit activations",
        layer.dynamic_scales and "dynamic activation scales",
    ]
    return ", ".join(map(str, filter(None, details)))


def _left_out(share: ModelShard) -> str:
    return f"Left out: {'; '.join([*share.left_out, *share.attention_left_out])}."
