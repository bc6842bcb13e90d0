"""Find where TP cuts through weights that share a scale. The engines cannot load such a split."""

from collections.abc import Iterator

from narrowbench.matrix.catalog.models.blocks import block
from narrowbench.matrix.catalog.models.config import Config
from narrowbench.matrix.catalog.models.parts import ExpertsPart, Linear, Part, Split
from narrowbench.matrix.catalog.models.quantisation import Quantisation
from narrowbench.matrix.catalog.models.schemes import QuantScheme

# The rows and the columns that share a scale. INT4 states its own groups.
_BLOCKS = {"fp8-block": (128, 128), "nvfp4": (1, 16)}


def cut_blocks(
    config: Config, quantisation: Quantisation, parts: list[list[Part]], split: Split
) -> str | None:
    """Say which layer is the first to be cut. `parts` are one GPU's, for each block."""
    for index, own in enumerate(parts if split.tp_size > 1 else []):
        for part, whole in zip(own, block(config, index, Split(split.model, 1, 1)), strict=True):
            for size, scheme, axis in _divided_sides(quantisation, index, part, whole, split):
                step = _BLOCKS.get(scheme.format, (1, max(1, scheme.group_size or 1)))[axis]
                if size % step:
                    return _sentence(part, size, step, scheme, split.tp_size)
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


def _sentence(part: Part, size: int, step: int, scheme: QuantScheme, tp_size: int) -> str:
    unit = f"{scheme.format} {'groups' if scheme.group_size else 'blocks'} of {step}"
    if isinstance(part, Linear):
        return (
            f"TP {tp_size} leaves the {part.name} layer {size} wide, which cuts its {unit}; "
            "choose a smaller --tp-sizes"
        )
    return (
        f"TP {tp_size} leaves each expert {size} wide, which cuts its {unit}; "
        f"--ep-sizes {tp_size} keeps them whole"
    )
