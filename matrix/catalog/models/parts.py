"""What the readers of a block give: its weights on one GPU, before their formats are known."""

from dataclasses import dataclass

from narrowbench.matrix.base.errors import UsageError


@dataclass(frozen=True)
class Split:
    """How a model is shared among GPUs."""

    model: str
    tp_size: int
    ep_size: int

    def share(self, size: int, what: str) -> int:
        """Give one GPU's share of `size`. `what` names it in an error, with a {} for the size."""
        return self._divided("--tp-sizes", self.tp_size, size, what)

    def share_or_copy(self, size: int, what: str) -> int:
        """Give one GPU's share of `size` items.

        With fewer items than GPUs, each GPU has a copy of one.
        """
        if size % self.tp_size and self.tp_size % size:
            raise SplitError(
                f"--tp-sizes: {self.tp_size} neither divides nor repeats the "
                f"{what.format(size)} of {self.model}"
            )
        return max(1, size // self.tp_size)

    def experts(self, count: int, width: int) -> tuple[int, int]:
        """Give the number and the width of one GPU's experts.

        EP deals out whole experts. What is left of TP then divides each.
        """
        if self.tp_size > self.ep_size and self.tp_size % self.ep_size:
            raise SplitError(f"--ep-sizes: {self.ep_size} does not divide TP {self.tp_size}")
        return (
            self._divided("--ep-sizes", self.ep_size, count, "{} experts"),
            self._divided(
                "--tp-sizes", max(1, self.tp_size // self.ep_size), width, "expert width {}"
            ),
        )

    def _divided(self, option: str, parts: int, size: int, what: str) -> int:
        if size % parts:
            raise SplitError(
                f"{option}: {parts} does not divide the {what.format(size)} of {self.model}"
            )
        return size // parts


class SplitError(UsageError):
    """No server could share the model in this way."""


@dataclass(frozen=True)
class Linear:
    """Weights with one input, which a server fuses into one product if their formats agree."""

    name: str
    parent: str  # The module that holds them, by its usual name.
    rows: dict[str, int]  # For each module. Other names of a module follow a |.
    k: int


@dataclass(frozen=True)
class ExpertsPart:
    parent: str
    experts: int
    top_k: int
    n: int
    k: int
    activation: str
    is_gated: bool


@dataclass(frozen=True)
class AttentionPart:
    """The softmax between the projections, with its cache."""

    kind: str  # As `layer_types` names it.
    heads: int
    kv_heads: int
    head_dim: int
    latent: int = 0
    has_own_cache: bool = True
    unmeasured: str | None = None  # Why the suite's work is not this.


# A text names something that is left out.
Part = Linear | ExpertsPart | AttentionPart | str
