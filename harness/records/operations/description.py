"""What the host knows of an operation. It is plain data, so reading it needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# The value of `Description.ceiling` for the operation that measures bandwidth.
MEMORY = "memory"

# A server gives these new values in every step, and so does the check.
LIVE_ARGUMENTS: tuple[str, ...] = (
    "a",
    "x",
    "topk_ids",
    "topk_weights",
    "starts",
    "counts",
    "row_groups",
)
LIVE_ARGUMENTS += ("q", "k", "v", "page_table", "lengths")


@dataclass(frozen=True)
class Mode:
    """One of several kinds of work that share a table. A plot labels its points with these."""

    format: str  # What the output is stored in. Empty if it is not quantised.
    label: str  # What sets it apart from other modes of that format.


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    title: str
    # For a reader of its tables: what the axes mean, and why a right kernel's error may be large.
    axes_note: str = ""
    error_note: str = ""
    # The address of a function that takes a case and a device, and gives a `Problem`.
    builder: str
    # Raise it when the timed inputs, the reference or the counts change.
    revision: int = 1
    # The sizes that make a shape. Findings and plots run along the first, and --m sets it.
    axes: tuple[str, ...]
    # What --set accepts. The first value is the default. A field of numbers takes any positive one.
    fields: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    # Fields that a case names only if they have another value than the default. Each gives the
    # values of other fields that it needs.
    optional: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    rate: Literal["flops", "bytes"]
    # What a user's kernel may ask for. Without any, the operation takes no user's kernel.
    arguments: tuple[str, ...] = ()
    # The values of the field `mode`, if it has one.
    modes: Mapping[str, Mode] = field(default_factory=dict)

    # Small shapes that every implementation must get right, by the name of their probe. The
    # probes of values are tried on the first that it takes. A size is lowered to a multiple that
    # it needs.
    probe_shapes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    # Values of a field, beside those that are timed, for a user's function that names it.
    probed_values: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)

    # Says why no such work can exist, if so. Planning then refuses the case.
    flaw: Callable[[Mapping[str, Any]], str | None] | None = None
    # About the most bytes that checking a case takes. One that cannot fit is never allocated.
    footprint: Callable[[Mapping[str, Any]], float] | None = None
    # Whether its weights are slow to build, so that the cases which share them run together.
    keeps_weights: bool = False

    # The axes, rows first, of the matrices that a model or a safetensors file can supply.
    activations: tuple[str, str] | None = None
    weight: tuple[str, str] | None = None
    # In place of those: the shapes that a file's matrix gives, from its name, rows and columns.
    tensor_shapes: Callable[[str, int, int], list[dict[str, int]]] | None = None
    # The operation that casts its activations. A sum over a model's layers counts that too.
    quantiser: str | None = None
    # As a ceiling, the rate that it gives: MEMORY, or the `math_dtype` of the work that it bounds.
    ceiling: str | None = None
    # As a yardstick, what findings call it.
    yardstick: str | None = None

    def normalised(self, fields: Mapping[str, int | str]) -> dict[str, int | str] | None:
        """Drop the optional fields at their defaults. None if another does not go with the rest."""
        kept = {
            name: value
            for name, value in fields.items()
            if name not in self.optional or value != self.fields[name][0]
        }
        needed = (pair for name in kept for pair in self.optional.get(name, {}).items())
        return kept if all(kept.get(name) == value for name, value in needed) else None

    @property
    def has_unmeasured_cast(self) -> bool:
        """Tell whether its activations come cast, although no suite has that cast."""
        return "a_scales" in self.arguments and self.quantiser is None

    @property
    def choices(self) -> Mapping[str, tuple[int | str, ...]]:
        """Give the values of every field, and the modes."""
        return {**self.fields, **({"mode": tuple(self.modes)} if self.modes else {})}
