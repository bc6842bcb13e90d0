"""What each KV cache format costs in time and in error, on one shape."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.reports.analysis.collate import Row
from narrowbench.reports.analysis.sections import Section
from narrowbench.reports.analysis.total_error import total_error

_OF_FORMAT = ("kv_format", "kv_scales")


@dataclass(frozen=True)
class FormatPoint:
    format: str
    token_bytes: int  # In one layer.
    name: str
    impl: str
    time_us: float
    error: float  # The format's and the kernel's together.


@dataclass(frozen=True)
class FormatCosts:
    section: int  # The place of the first section that it draws on.
    shape: str
    points: list[FormatPoint]


def format_costs(sections: list[Section]) -> Iterator[FormatCosts]:
    """Give the formats' costs for each kind of attention layer, on its longest decode."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for place, section in enumerate(sections):
        if section.has_kv_cache:
            fields = (pair for pair in section.first["fields"] if pair[0] not in _OF_FORMAT)
            groups[section.first["gpu"], section.setting, *fields].append(place)
    for places in groups.values():
        by_shape: dict[str, list[FormatPoint]] = defaultdict(list)
        sizes = {}
        for section in map(sections.__getitem__, places):
            for shape, line in section.latest.items():
                for name in filter(line.__contains__, section.choices or section.contenders):
                    by_shape[shape].append(_point(section, name, line[name]))
                    sizes[shape] = line[name]["sizes"]
        ranks = {
            shape: (
                len({x.format for x in by_shape[shape]}),
                own["q"] == 1,
                own["m"] * own["context"],
            )
            for shape, own in sizes.items()
        }
        if ranks and ranks[best := max(ranks, key=ranks.__getitem__)][0] > 1:
            yield FormatCosts(places[0], best, by_shape[best])


def _point(section: Section, name: str, row: Row) -> FormatPoint:
    fields, sizes = dict(section.first["fields"]), row["sizes"]
    size = KV_FORMATS[fields["kv_format"]].token_bytes(
        sizes["kv_heads"], sizes["head_dim"], is_latent="latent" in fields
    )
    label = ", ".join(fields[field] for field in _OF_FORMAT if field in fields)
    error = total_error(row["format_error"], row["kernel_error"])
    return FormatPoint(label, size, name, row["impl"], row["time_us"], error)
