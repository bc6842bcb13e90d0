"""Each group of A's rows times its own matrix: one of the two products in an expert layer."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.formats.layouts import round_up
from narrowbench.harness.formats.weights import FORMATS, Weights, quantize_weights
from narrowbench.harness.judges import require_form
from narrowbench.harness.operations import routing
from narrowbench.harness.operations.draws import normal
from narrowbench.harness.operations.gemm import shape_of
from narrowbench.harness.operations.problem import InputChange, Problem
from narrowbench.harness.operations.product import Product
from narrowbench.harness.operations.product_probes import OperandRange, ProductProbes
from narrowbench.harness.operations.weight_gemms import FAST_ACCUMULATION
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import require_multiples

ALIGNMENT = 128


@dataclass(frozen=True)
class GroupedInputs:
    """The inputs of a grouped product.

    Each group starts on a multiple of 128 rows. When masked, all have the same capacity.
    """

    a: Weights  # With the padding between groups.
    b: Weights  # Groups x N x K.
    layout: str
    # These all say the same, and the check changes them all in place.
    starts: Tensor
    counts: Tensor
    row_groups: Tensor  # For each row of A, its group, or -1 for padding.
    ends: Tensor  # Where each group's padding ends.
    rows: Tensor  # Those of A that are not padding.

    @property
    def grouping(self) -> tuple[Tensor, ...]:
        return self.starts, self.counts, self.row_groups, self.ends, self.rows

    @property
    def output_shape(self) -> tuple[int, int]:
        return len(self.a.data), self.b.data.shape[1]

    def empty_output(self) -> Tensor:
        return self.a.data.new_empty(self.output_shape, dtype=torch.bfloat16)

    def valid_rows(self, output: Tensor) -> Tensor:
        require_form("the output", output, self.output_shape, torch.bfloat16, self.rows.device)
        return output[self.rows]


def _grouping(
    counts: list[int], layout: str, device: torch.device, least_rows: int = 0
) -> tuple[Tensor, ...]:
    rooms = [max(counts)] * len(counts) if layout == "masked" else counts
    *starts, total = itertools.accumulate((round_up(x, ALIGNMENT) for x in rooms), initial=0)
    total = max(total, least_rows)
    row_groups = torch.full((total,), -1, dtype=torch.int32)
    for group, (start, count) in enumerate(zip(starts, counts, strict=True)):
        row_groups[start : start + count] = group
    first, sizes, ends = (
        torch.tensor(x, dtype=torch.int32) for x in (starts, counts, [*starts[1:], total])
    )
    rows = (row_groups >= 0).nonzero()[:, 0]
    return tuple(x.to(device) for x in (first, sizes, row_groups, ends, rows))


def grouped_gemm(case: Case, device: torch.device) -> Problem:
    require_multiples(case, {"n": ALIGNMENT, "k": ALIGNMENT})
    (m, n, k), groups, name = shape_of(case), int(case["experts"]), str(case["format"])
    chosen = routing.choose("uniform", m, 1, groups, device)
    counts = chosen.flatten().bincount(minlength=groups).tolist()
    layout = str(case["layout"])
    grouping = _grouping(counts, layout, device)
    total, rows = len(grouping[2]), grouping[-1]
    b_block = FORMATS[name].block_in(n, k)
    a_block = (1, b_block[1])

    def quantized(x: Tensor, block: tuple[int, int]) -> Weights:
        """Quantise with scales that are powers of two.

        Blackwell's DeepGEMM takes no others, and they cost Hopper's nothing.
        """
        return quantize_weights(x, replace(FORMATS[name], block=block), pow2=True)

    def draw(generator: Generator) -> Tensor:
        return quantized(normal((total, k), generator), a_block).data

    def product(left: Tensor, right: Tensor) -> Product:
        a = quantized(left.new_zeros(total, k).index_copy_(0, rows, left), a_block)
        b = quantized(right, b_block)
        by_group = b.map(lambda x: x.unflatten(0, (groups, -1)))
        inputs = GroupedInputs(a, by_group, layout, *(x.clone() for x in grouping))
        return Product(
            inputs=inputs,
            operands=(*a.tensors, *b.tensors, inputs.starts, inputs.counts),
            draw=draw,
            decode_a=lambda values: replace(a, data=values).dequantize()[rows],
            a_scales=a.scales,
            decode_b=b.dequantize,
            math_dtype="fp8",
            tolerance=None if name == "fp8-block" else FAST_ACCUMULATION,
            weight_bits=8,
            groups=counts,
        )

    hard = ProductProbes(
        (m, groups * n, k), OperandRange(a_block, -24, 24), OperandRange(b_block, -12, 24), product
    )
    originals = gaussian(m, k, "a", device), gaussian(groups * n, k, "b", device)
    timed = product(*originals)
    problem = timed.problem(originals, hard.probes())

    def renew(generator: Generator) -> InputChange:
        """Hand each group's number of rows to another group, as a new routing would."""
        turn = int(torch.randint(1, max(2, groups), (), generator=generator, device=device))
        moved = counts[turn:] + counts[:turn]
        if layout == "contiguous":
            # Groups that take as many padded rows would keep their starts, so one is emptied.
            first = next(group for group, count in enumerate(moved) if count)
            emptied, moved[first] = moved[first], 0
            moved[-1] += emptied
        new, a, values = _grouping(moved, layout, device, total), timed.inputs.a, draw(generator)
        regrouped = replace(
            timed, groups=moved, decode_a=lambda data: replace(a, data=data).dequantize()[new[-1]]
        )
        writes = list(zip(timed.inputs.grouping, new, strict=True))
        return InputChange(values, regrouped.judge_of(values), writes)

    padding = problem.inputs.a.nbytes * (total - m) // total
    unread_bytes = padding + counts.count(0) * problem.inputs.b[0].nbytes
    return replace(problem, renew=renew, unread_bytes=unread_bytes)
