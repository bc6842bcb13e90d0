"""What `narrowbench advise` was asked. A run stores it, so that the advice can be made again."""

from dataclasses import dataclass, field, replace
from typing import Literal

from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.operations import describe

# A server decodes at most about this many sequences in one step. A larger step is prefill.
MOST_DECODED = 256

Phase = Literal["decode", "prefill"]


@dataclass(frozen=True, kw_only=True)
class AskedLayer:
    name: str
    kind: Literal["dense", "moe"]
    format: str
    count: int  # Of its uses in one step.
    may_be_folded: bool = False  # Into another kernel by an engine, so that a trace lacks it.
    # Where an engine may fuse the shared expert: the layer that has it, or one that this replaces.
    fusion: Literal["fused", "apart"] | None = None
    op: str | None = None  # None if no flag is measured for it.
    case: Case = field(default_factory=dict)  # All but the number of tokens.

    def at(self, tokens: int) -> Case:
        return {describe(self.op or "").axes[0]: tokens, **self.case}


@dataclass(frozen=True, kw_only=True)
class AdviceRequest:
    model: str
    is_local: bool  # Whether a server needs the model's path, which results never hold.
    tp_size: int
    ep_size: int
    layers: list[AskedLayer]
    left_out: list[str]
    tokens: list[int]  # Of each step. In a mix, a repeated one counts that often.
    is_mix: bool
    rounds: int  # The fewest that a backend needs, to be advised.
    with_slow: bool = False
    revision: str | None = None  # On Hugging Face. The model's name ends in it, after an @.
    side_file_method: str | None = None  # Of quantisation, where a server must be told it.
    needs_own_code: bool = False

    def __post_init__(self) -> None:
        counts = [*self.tokens, *(layer.count for layer in self.layers), self.rounds]
        if not (self.tokens and self.layers) or min(counts) < 1:
            raise ValueError("it needs layers and tokens, and every count must be positive")

    @property
    def steps(self) -> list[int]:
        return sorted(set(self.tokens))

    def as_served(self, *, is_fused: bool) -> "AdviceRequest":
        """Give the request with only the layers that an engine runs."""
        unused = "apart" if is_fused else "fused"
        return replace(self, layers=[layer for layer in self.layers if layer.fusion != unused])

    def recounted(self, counts: list[int]) -> "AdviceRequest":
        """Give the request for a model that has each of the checkpoint's layers this often."""
        own = zip(self.as_served(is_fused=False).layers, counts, strict=True)
        layers = [replace(layer, count=count) for layer, count in own]
        experts = (x.count for x in layers if x.kind == "moe" and x.fusion)
        fused = (x for x in self.layers if x.fusion == "fused")
        layers += [replace(x, count=count) for x, count in zip(fused, experts, strict=True)]
        return replace(self, layers=layers)


def phase_of(tokens: int) -> Phase:
    return "decode" if tokens <= MOST_DECODED else "prefill"
