"""Find where TP cuts through weights that share a scale. The engines cannot load such a split."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from narrowbench.matrix.catalog.models.blocks import block
from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import ExpertsPart, Linear, Part, Split, SplitError
from narrowbench.matrix.catalog.models.quantisation import Quantisation
from narrowbench.matrix.catalog.models.schemes import QuantScheme

# The rows and the columns that share a scale. INT4 states its own groups.
_BLOCKS = {"fp8-block": (128, 128), "nvfp4": (1, 16)}


def cut_blocks(
    config: Config, quantisation: Quantisation, parts: list[list[Part]], split: Split
) -> str | None:
    """Say which layer is the first to be cut, and what would keep it whole."""
    if not (cut := _first_cut(config, quantisation, parts, split)):
        return None
    part, size, step, scheme = cut
    unit = f"{scheme.format} {'groups' if scheme.group_size else 'blocks'} of {step}"
    what = f"the {part.name} layer" if isinstance(part, Linear) else "each expert"
    cure = f"--ep-sizes {split.tp_size}"
    if isinstance(part, Linear):
        cure = f"--tp-sizes {_largest_whole(config, quantisation, len(parts), split)}"
    return (
        f"TP {split.tp_size} leaves {what} {size} wide, which cuts its {unit}; "
        f"{cure} keeps them whole"
    )


def _largest_whole(config: Config, quantisation: Quantisation, blocks: int, split: Split) -> int:
    """Give the largest divisor of the TP size that cuts nothing."""
    for size in (size for size in range(split.tp_size // 2, 1, -1) if split.tp_size % size == 0):
        with contextlib.suppress(SplitError):
            smaller = replace(split, tp_size=size)
            parts = [list(block(config, index, smaller)) for index in range(blocks)]
            if not _first_cut(config, quantisation, parts, smaller):
                return size
    return 1


def _first_cut(
    config: Config, quantisation: Quantisation, parts: list[list[Part]], split: Split
) -> tuple[Part, int, int, QuantScheme] | None:
    """Give the part, its side, and its block's side and format. `parts` are those of each block."""
    for index, own in enumerate(parts if split.tp_size > 1 else []):
        for part, whole in zip(own, block(config, index, Split(split.model, 1, 1)), strict=True):
            for size, scheme, axis in _divided_sides(quantisation, index, part, whole, split):
                step = _BLOCKS.get(scheme.format, (1, max(1, scheme.group_size or 1)))[axis]
                if size % step:
                    return part, size, step, scheme
    return None


def _divided_sides(
    quantisation: Quantisation, index: int, part: Part, whole: Part, split: Split
) -> Iterator[tuple[int, QuantScheme, int]]:
    """Give each side that TP has shortened, with its format. 0 is for rows, and 1 for columns."""
    if isinstance(part, ExpertsPart) and isinstance(whole, ExpertsPart) and part.n < whole.n:
        every = part.experts * split.ep_size
        yield part.n, quantisation.of_experts(index, part.parent, "down", every), 1
    if isinstance(part, Linear) and isinstance(whole, Linear):
        for module, rows in part.rows.items():
            sides = enumerate([(rows, whole.rows[module]), (part.k, whole.k)])
            for axis, (size, before) in sides:
                if size < before:
                    yield size, quantisation.of_dense(index, part.parent, module), axis
