"""What the engines' expert layers and grouped products share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from narrowbench.harness.adapters import HOPPER, Needs, Prepared
from narrowbench.harness.adapters.common import layouts
from narrowbench.harness.operations.expert_reference import MoeInputs
from narrowbench.harness.operations.grouped_gemm import GroupedInputs

ROUTES_INSIDE = "chooses the top k from logits inside the timed call"
DEEPGEMM = Needs(min_capability=HOPPER, max_capability=(10, 3), values={"format": ["fp8-block"]})


def skipped_probes(inputs: MoeInputs) -> tuple[str, ...]:
    """Name the probes that an engine's layer cannot take: without EP, it has every expert."""
    return ("foreign-slots",) if inputs.ep_size == 1 else ()


def deepgemm_grouped(
    inputs: GroupedInputs,
    contiguous: Callable[..., Any],
    masked: Callable[..., Any],
    transform: Callable[..., Tensor],
    library: str,
) -> Prepared:
    """Prepare DeepGEMM's grouped product. Both engines ship it, and call it alike."""
    a, b, out, (groups, n, k) = inputs.a, inputs.b, inputs.empty_output(), inputs.b.data.shape
    assert a.scales is not None
    is_masked = inputs.layout == "masked"
    data, scales, target = (
        x.unflatten(0, (groups, -1)) if is_masked else x for x in (a.data, a.scales, out)
    )
    scales, b_scales = scales.mT.contiguous().mT, b.scales
    if layouts.is_blackwell():
        recipe, a_groups = (1, 128, 128), groups if is_masked else None
        scales = transform(scales, data.shape[-2], k, recipe, a_groups, is_sfa=True)
        b_scales = transform(b_scales, n, k, recipe, groups, is_sfa=False)
    operands = (data, scales), (b.data, b_scales), target
    owners = inputs.row_groups
    expected = -(-len(inputs.rows) // groups)

    def run() -> Tensor:
        masked(*operands, inputs.counts, expected) if is_masked else contiguous(*operands, owners)
        return out

    return Prepared(run, inputs.valid_rows, library)
