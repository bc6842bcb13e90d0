"""The time of all of a model's attention layers, for each step and cache format."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from narrowbench.harness.records.cases import fields_text
from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.sections import Section

# The fields that are the layer's own. A sum is over one value of each of the others.
_OF_LAYER = ("window", "sinks", "latent")


class Step(NamedTuple):
    m: int
    q: int
    context: int


class Setup(NamedTuple):
    """What a server is started with, but for its backend."""

    env: str
    run: str
    fields: str


class Fastest(NamedTuple):
    time_us: float  # Of every block.
    impl: str


@dataclass(frozen=True)
class AttentionSums:
    model: PlannedModel
    gpu: str
    setting: str
    by_step: dict[Step, dict[Setup, Fastest]]


def attention_sums(model: PlannedModel, sections: list[Section]) -> Iterator[AttentionSums]:
    """Give the sums for each GPU and setting. One backend runs every layer, as in a server."""
    by_setting: dict[tuple[str, str], list[Section]] = defaultdict(list)
    for section in sections if model.attention else []:
        if section.has_kv_cache and not section.has_split_shapes:
            by_setting[section.first["gpu"], section.setting].append(section)
    for (gpu, setting), own in by_setting.items():
        by_step: dict[Step, dict[Setup, Fastest]] = defaultdict(dict)
        for (step, setup, impl), times in sorted(_layer_times(model, own).items()):
            if len(times) == len(model.attention):
                total = Fastest(sum(times.values()), impl)
                by_step[step][setup] = min(total, by_step[step].get(setup, total))
        if by_step:
            yield AttentionSums(model, gpu, setting, dict(by_step))


def _layer_times(
    model: PlannedModel, sections: list[Section]
) -> dict[tuple[Step, Setup, str], dict[int, float]]:
    """Give each measured layer's time in all its blocks, by its place in the model's list."""
    found: dict[tuple[Step, Setup, str], dict[int, float]] = defaultdict(dict)
    for section in sections:
        fields = section.first["fields"]
        of_layer = {name: value for name, value in fields if name in _OF_LAYER}
        others = " ".join(fields_text(pair for pair in fields if pair[0] not in _OF_LAYER))
        for row in (
            x[name] for x in section.latest.values() for name in section.choices if name in x
        ):
            sizes = dict(row["sizes"])
            step = Step(*map(sizes.pop, Step._fields))
            key = step, Setup(row["env"], row["run"], others), row["impl"]
            for place, layer in enumerate(model.attention):
                if layer.case == sizes | of_layer:
                    found[key][place] = layer.count * row["time_us"]
    return found
