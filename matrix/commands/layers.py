"""`narrowbench layers`."""

import json
from dataclasses import asdict

from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.layers import Layer, ModelShard
from narrowbench.reports.tables.table import Table


def show_layers(text: str, tp_sizes: list[int], ep_sizes: list[int], form: str) -> None:
    splits = lookup.splits(tp_sizes, ep_sizes)
    if form == "json" and len(splits) > 1:
        raise UsageError("--format json takes one TP size and one EP size")
    checkpoint = lookup.find_one(text).checkpoint
    shares = [checkpoint.on_one_gpu(*split) for split in splits]
    for share in (share for share in shares if share.unservable):
        terminal.warn(f"warning: {share.name} cannot be served so: {share.unservable}")
    if form == "json":
        print(json.dumps(list(map(_entry, shares[0].layers)), indent=2))
        terminal.say(_left_out(shares[0]))
    else:
        terminal.show_tables(list(map(_table, shares)))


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
    return f"Left out: {'; '.join(share.left_out)}."
