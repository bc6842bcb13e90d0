"""One GPU's share of a whole model, and the memory that its weights take."""

from dataclasses import dataclass, field, replace

from narrowbench.harness.records.advice_request import AskedLayer
from narrowbench.reports.analysis.advice.memory import elements
from narrowbench.reports.analysis.estimate.work import bytes_of_a_weight

# Formats whose scales cover this many weights of a row, so that it must be a multiple.
_GROUPS = {"fp8-block": 128, "int4": 128, "mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True, kw_only=True)
class WholeModel:
    name: str
    tp_size: int
    ep_size: int
    blocks: int
    hidden: int
    layers: list[AskedLayer]  # The dense and expert ones, which a checkpoint may quantise.
    attention: list[AskedLayer]  # In the cache's format. `owns_cache` is 0 if it reads another's.
    routers: list[AskedLayer]
    head: AskedLayer
    other_bytes: int  # The embedding, unless it is the head, and any vision encoder.
    state_layers: int = 0  # Of linear attention or Mamba.
    state_elements: int = 0  # Of one sequence, in all of those.
    state_itemsize: int | None = None  # If the model states it.
    most_tokens: int | None = None
    left_out: list[str] = field(default_factory=list)

    @property
    def weighted(self) -> list[AskedLayer]:
        return [*self.layers, *self.routers, self.head]

    @property
    def weight_bytes(self) -> int:
        return round(sum(map(bytes_of, self.weighted))) + self.other_bytes

    @property
    def format(self) -> str:
        """Give the format that most of its layers' weights have."""
        return max(
            (layer.format for layer in self.layers),
            key=lambda format: sum(
                x.count * elements(x) for x in self.layers if x.format == format
            ),
        )

    @property
    def kv_format(self) -> str:
        return self.attention[0].format if self.attention else "bf16"

    def in_formats(self, format: str, kv_format: str) -> "WholeModel | None":
        """Give it with its weights and its cache in these, or None if the sizes rule that out."""
        cached = replace(self, attention=[replace(x, format=kv_format) for x in self.attention])
        if format == self.format:
            return cached
        rows = (x.case[axis] for x in self.layers for axis in ("kn" if x.kind == "moe" else "k"))
        if any(int(size) % _GROUPS.get(format, 1) for size in rows):
            return None
        return replace(cached, layers=[replace(layer, format=format) for layer in self.layers])


def bytes_of(layer: AskedLayer) -> float:
    return layer.count * elements(layer) * bytes_of_a_weight(layer.format, layer.case)
