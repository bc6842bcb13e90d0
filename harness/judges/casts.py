"""Judge a cast code by code.

A limit on the distance from the reference would have to admit the whole step that a near tie
can cause, and so would admit real faults. Instead, each scale and each code must be one that
exact rounding gives for a value within the scheme's slack of the true one.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import rows_per_chunk
from narrowbench.harness.formats.elements import E4M3
from narrowbench.harness.judges import WrongResultError, require_contiguous, require_form
from narrowbench.harness.judges.accuracy import Errors, errors
from narrowbench.harness.judges.bias import BiasTest
from narrowbench.harness.judges.schemes import Scheme


@dataclass(frozen=True)
class Cast:
    """The canonical output of a cast. Blocks run along the rows, and scales are not swizzled."""

    data: Tensor  # E4M3, or bytes of two E2M1 codes.
    scales: Tensor
    global_scale: Tensor | None = None  # The encode scale, if the kernel had to find it.


@dataclass(frozen=True)
class CastJudge:
    source: Tensor  # The values to cast. It must not be the live operand, which the check changes.
    scheme: Scheme
    reference: Tensor  # The reference quantiser's decoded output.
    global_scale: float = 1.0
    finds_global_scale: bool = False
    stochastic: bool = False
    # The last output that passed. The same bytes would get the same verdict.
    _passed: list[tuple[Tensor, Tensor, float, Errors]] = field(default_factory=list, init=False)

    @property
    def _forms(self) -> list[tuple[tuple[int, int], torch.dtype]]:
        (rows, columns), scheme = self.source.shape, self.scheme
        fp8, packed = ((rows, columns), torch.float8_e4m3fn), ((rows, columns // 2), torch.uint8)
        scales = (rows, columns // scheme.block_size), scheme.scale_dtype
        return [fp8 if scheme.element == E4M3 else packed, scales]

    @property
    def output_sizes(self) -> list[int]:
        return [rows * columns * dtype.itemsize for (rows, columns), dtype in self._forms]

    def check_form(self, output: Cast) -> None:
        data_form, scale_form = self._forms
        require_form("the data", output.data, *data_form, self.source.device)
        require_form("the scale matrix", output.scales, *scale_form, self.source.device)
        require_contiguous(output.data)

    def __call__(self, output: Cast) -> Errors:
        self.check_form(output)
        global_scale = self._global_scale_of(output)
        data, scales = (
            x.contiguous().flatten().view(torch.uint8) for x in (output.data, output.scales)
        )
        known = next(iter(self._passed), None)
        if known and known[0].equal(data) and known[1].equal(scales) and known[2] == global_scale:
            return known[3]
        found = self._inspect(output, global_scale)
        self._passed[:] = [(data.clone(), scales.clone(), global_scale, found)]
        return found

    def _inspect(self, output: Cast, global_scale: float) -> Errors:
        inspection = _Inspection(self, global_scale)
        step = rows_per_chunk(self.source.shape[1])
        for start in range(0, len(self.source), step):
            inspection.add(output, slice(start, start + step))
        found = errors(inspection.decoded, inspection.expected)
        if fault := inspection.fault():
            raise WrongResultError(fault, found)
        return found

    def _global_scale_of(self, output: Cast) -> float:
        if not self.finds_global_scale:
            return self.global_scale
        if output.global_scale is None:
            raise WrongResultError("there is no global scale")
        if not self.source.any():
            return self.global_scale  # Libraries differ here, and any scale gives zeros.
        found = output.global_scale.item()
        if not abs(self.global_scale - found) <= self.scheme.slack * found < float("inf"):
            raise WrongResultError(f"the global scale is {found:.6g}, not {self.global_scale:.6g}")
        return found


class _Inspection:
    """Goes through one output in chunks of rows."""

    def __init__(self, judge: CastJudge, global_scale: float) -> None:
        self._judge, self._global_scale = judge, global_scale
        self._bias = BiasTest(judge.source.device)
        self._bad_scales: list[Tensor] = []
        self._bad_codes: list[Tensor] = []
        self.decoded = torch.empty_like(judge.reference)
        # Any draw of stochastic rounding is right, so its errors are from the nearer neighbour.
        self.expected = torch.empty_like(judge.reference) if judge.stochastic else judge.reference

    def add(self, output: Cast, rows: slice) -> None:
        scheme, source = self._judge.scheme, self._judge.source[rows]
        blocks = len(source), -1, scheme.block_size
        exact = source.double().reshape(blocks) * self._global_scale
        scales = scheme.decode_scales(output.scales[rows])
        codes = scheme.element.decode(output.data[rows], source.shape[1]).reshape(blocks)
        amax = exact.abs().amax(dim=2)
        self._bad_scales.append((~self._scales_fit(scales, amax)).sum(dim=1))

        # Each code is judged against the kernel's own scale.
        scales = scales[:, :, None]
        values = torch.where(exact == 0, 0, exact / scales)
        fit = (scales == 0) & codes.isfinite() | self._codes_fit(codes, values)
        self._bad_codes.append((~fit).sum(dim=(1, 2)))
        self.decoded[rows] = (codes * scales / self._global_scale).flatten(1)
        if self._judge.stochastic:
            nearer = self._tally(codes, values, counted=scales > 0)
            self.expected[rows] = (nearer * scales / self._global_scale).flatten(1)

    def _scales_fit(self, scales: Tensor, amax: Tensor) -> Tensor:
        scheme = self._judge.scheme
        low = scheme.scale_for(amax * (1 - scheme.slack))
        high = scheme.scale_for(amax * (1 + scheme.slack)).clamp_min(scheme.scale_floor)
        return (low <= scales) & (scales <= high) | (amax == 0) & scales.isfinite()

    def _codes_fit(self, codes: Tensor, values: Tensor) -> Tensor:
        scheme, sizes = self._judge.scheme, values.abs()
        never, always = _DIRECTED if self._judge.stochastic else (None, None)
        low = scheme.element.round(sizes * (1 - scheme.slack), never)
        high = scheme.element.round(sizes * (1 + scheme.slack), always)
        toward_value = torch.where(values < 0, -codes, codes)
        return (low <= toward_value) & (toward_value <= high)

    def _tally(self, codes: Tensor, values: Tensor, counted: Tensor) -> Tensor:
        """Feed the bias test, and give the neighbour of each value that its code is nearer to."""
        below, above = (self._judge.scheme.element.round(values, noise) for noise in _DIRECTED)
        gap = above - below
        chance, outcome = (values - below) / gap, (codes - below) / gap
        self._bias.add(chance, outcome, values < 0, counted & (gap != 0))
        return torch.where(outcome > 0.5, above, below)

    def fault(self) -> str | None:
        if not self.decoded.isfinite().all():
            return "the output holds NaN or infinity, or was not written"
        elements = self.decoded.numel()
        for what, by_row, total in (
            ("scales", self._bad_scales, elements // self._judge.scheme.block_size),
            ("codes", self._bad_codes, elements),
        ):
            counts = torch.cat(by_row)
            if bad := int(counts.sum()):
                first = int(counts.nonzero()[0])
                return f"{bad} of {total} {what} are wrong, the first in row {first}"
        return self._bias.fault() if self._judge.stochastic else None


# As noise, these round toward zero and away from it.
_DIRECTED = torch.tensor(1.0), torch.tensor(0.0)
