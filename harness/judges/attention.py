"""Judge attention's output head by head, within what its cache format allows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbench.harness.judges import require_form
from narrowbench.harness.judges.accuracy import NO_ERRORS, Errors, worst
from narrowbench.harness.judges.dense import DenseJudge
from narrowbench.harness.records.kv_formats import KV_FORMATS

# A kernel rounds the probabilities and the output to BF16. With a cache of one FP8 scale, it may
# round the query and the probabilities to the cache's own type, which costs about 4% or 8%.
SIXTEEN_BIT_LIMIT = 2.0**-7
_LIMITS = {"bf16": SIXTEEN_BIT_LIMIT, "fp8": 0.08, "fp8_e5m2": 0.16}
_WITH_OWN_SCALES = 2 * SIXTEEN_BIT_LIMIT  # A code at a tie may round either way.


def limit_of(kv_format: str) -> float:
    return KV_FORMATS[kv_format].total_limit or _LIMITS.get(kv_format, _WITH_OWN_SCALES)


@dataclass(frozen=True)
class AttentionJudge:
    reference: Tensor  # A row for each head of each new token.
    heads: int
    limit: float  # On the whole. One of many heads or elements strays further.
    # What rounding the query to the cache's type does here, as a right kernel may.
    of_rounding: Errors = NO_ERRORS

    @property
    def output_sizes(self) -> list[int]:
        return [self.reference.numel() * torch.bfloat16.itemsize]

    def check_form(self, output: Tensor) -> None:
        rows, width = self.reference.shape
        shape = rows // self.heads, self.heads * width
        require_form("the output", output, shape, torch.bfloat16, self.reference.device)

    def __call__(self, output: Tensor) -> Errors:
        self.check_form(output)
        usual = Errors(self.limit, 3 * self.limit, 15 * self.limit)
        limits = worst([usual, self.of_rounding.times(1.5)])
        by_head = DenseJudge(self.reference, torch.bfloat16, limits, heads=self.heads)
        return by_head(output.reshape_as(self.reference))
