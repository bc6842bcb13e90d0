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
from narrowbench.harness.judges import (
    WrongResultError,
    first_place,
    require_contiguous,
    require_form,
    span_text,
)
from narrowbench.harness.judges.accuracy import NO_ERRORS, Errors, errors
from narrowbench.harness.judges.bias import BiasTest
from narrowbench.harness.judges.schemes import CastScheme
from narrowbench.harness.records.reasons import Reason


@dataclass(frozen=True)
class Cast:
    """The canonical output of a cast. Blocks run along the rows, and scales are not swizzled."""

    data: Tensor  # E4M3, or bytes of two E2M1 codes.
    scales: Tensor
    global_scale: Tensor | None = None  # The encode scale, if the kernel had to find it.
    padding: Tensor | None = None  # The scales that only fill the tiles of a swizzled layout.


@dataclass(frozen=True)
class CastJudge:
    source: Tensor  # The values to cast. It must not be the live operand, which the check changes.
    scheme: CastScheme
    # The reference quantiser's decoded output. It gives the errors, and has no part in the verdict.
    reference: Tensor | None = None
    global_scale: float = 1.0
    finds_global_scale: bool = False
    stochastic: bool = False
    # A block with a smaller amax may come out as any values that are under this too.
    negligible: float = 0.0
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
        _require_layout(output.scales, column_major=self.scheme.column_major_scales)

    def __call__(self, output: Cast) -> Errors:
        self.check_form(output)
        if output.padding is not None:
            self._require_padding(output.padding)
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
        found = inspection.errors()
        if fault := inspection.fault():
            raise WrongResultError(fault, None if self.reference is None else found)
        return found

    def _require_padding(self, padding: Tensor) -> None:
        """Raise unless the padding's scales are what a block of zeros would get.

        A GEMM reads whole tiles.
        """
        scales = self.scheme.decode_scales(padding)
        stray = scales[~((scales >= 0) & (scales <= self.scheme.scale_floor))]
        if len(stray):
            counts = {"count": len(stray), "total": len(scales)}
            raise WrongResultError(Reason.of("wrong-padding", found=stray[0].item(), **counts))

    def _global_scale_of(self, output: Cast) -> float:
        if not self.finds_global_scale:
            return self.global_scale
        if output.global_scale is None:
            raise WrongResultError(self._wrong_global_scale("absent"))
        if not self.source.any():
            return self.global_scale  # Libraries differ here, and any scale gives zeros.
        found = output.global_scale.item()
        if not abs(self.global_scale - found) <= self.scheme.slack * found < float("inf"):
            raise WrongResultError(self._wrong_global_scale(found))
        return found

    def _wrong_global_scale(self, found: float | str) -> Reason:
        return Reason.of("wrong-global-scale", found=found, needed=self.global_scale)


def _require_layout(scales: Tensor, *, column_major: bool) -> None:
    """Raise unless the scales have the layout that the next kernel assumes.

    Columns may be padded, as the copy engine needs.
    """
    (rows, columns), (down, across) = scales.shape, scales.stride()
    is_column_major = (rows == 1 or down == 1) and (columns == 1 or across >= rows)
    if not (is_column_major if column_major else scales.is_contiguous()):
        name, wanted = ("column", (1, rows)) if column_major else ("row", (columns, 1))
        found, needed = str(scales.stride()), f"{name}-major, as {wanted}"
        raise WrongResultError(Reason.of("wrong-strides", found=found, needed=needed))


@dataclass
class _Misfits:
    """The scales or the codes that lie outside their bounds."""

    what: str
    place: str  # What a column of these is called.
    count: int = 0
    total: int = 0
    first: str = ""

    def add(self, top: int, fit: Tensor, found: Tensor, *bounds: Tensor) -> None:
        bad = int((~fit).sum())
        if bad and not self.count:
            row, column = at = first_place(~fit.flatten(1))
            value, *span = (x.flatten(1)[at].item() for x in (found, *bounds))
            self.first = (
                f"the first in row {top + row}, {self.place} {column}: it is {value:.6g}, "
                f"and should be {span_text(*span)}"
            )
        self.count, self.total = self.count + bad, self.total + fit.numel()

    def reason(self) -> Reason:
        return Reason.of(f"wrong-{self.what}", count=self.count, total=self.total, first=self.first)


class _Inspection:
    """Goes through one output in chunks of rows."""

    def __init__(self, judge: CastJudge, global_scale: float) -> None:
        self._judge, self._global_scale = judge, global_scale
        self._bias = BiasTest(judge.source.device) if judge.stochastic else None
        self._scales, self._codes = _Misfits("scales", "block"), _Misfits("codes", "column")
        self._decoded = torch.empty_like(judge.source, dtype=torch.float32)
        # Any draw of stochastic rounding is right, so its errors are from the nearer neighbour.
        self._nearer = torch.empty_like(self._decoded) if judge.stochastic else None

    def add(self, output: Cast, rows: slice) -> None:
        scheme, source = self._judge.scheme, self._judge.source[rows]
        blocks = len(source), -1, scheme.block_size
        exact = source.double().reshape(blocks) * self._global_scale
        scales = scheme.decode_scales(output.scales[rows])[:, :, None]
        codes = scheme.element.decode(output.data[rows], source.shape[1]).reshape(blocks)
        amax, decoded = exact.abs().amax(dim=2, keepdim=True), codes * scales
        excused = self._excused(amax, decoded)

        low = scheme.scale_for(amax * (1 - scheme.slack))
        high = scheme.scale_for(amax * (1 + scheme.slack))
        fit = (low <= scales) & (scales <= high.clamp_min(scheme.scale_floor))
        fit |= (amax == 0) & scales.isfinite() | excused
        self._scales.add(rows.start, fit, scales, low, high)

        # Each code is judged against the kernel's own scale.
        values = torch.where(exact == 0, 0, exact / scales)
        inner, outer = self._code_bounds(values)
        fit = (torch.minimum(inner, outer) <= codes) & (codes <= torch.maximum(inner, outer))
        fit |= ((scales == 0) | excused) & codes.isfinite()
        self._codes.add(rows.start, fit, codes, inner, outer)

        self._decoded[rows] = (decoded / self._global_scale).flatten(1)
        if self._bias and self._nearer is not None:
            nearer = self._tally(self._bias, codes, values, counted=scales > 0)
            self._nearer[rows] = (nearer * scales / self._global_scale).flatten(1)

    def _excused(self, amax: Tensor, decoded: Tensor) -> Tensor | bool:
        limit = self._judge.negligible * self._global_scale
        return limit > 0 and (amax < limit) & (decoded.abs().amax(dim=2, keepdim=True) < limit)

    def _code_bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Give the codes nearest to zero and farthest from it that each value may have."""
        scheme = self._judge.scheme
        slack = 0.0 if scheme.exact_division else scheme.slack
        never, always = _DIRECTED if self._judge.stochastic else (None, None)
        inner = scheme.element.round(values * (1 - slack), never)
        is_exact = not (slack or self._judge.stochastic)
        return inner, inner if is_exact else scheme.element.round(values * (1 + slack), always)

    def _tally(self, bias: BiasTest, codes: Tensor, values: Tensor, counted: Tensor) -> Tensor:
        """Feed the bias test, and give the neighbour of each value that its code is nearer to."""
        below, above = (self._judge.scheme.element.round(values, noise) for noise in _DIRECTED)
        gap = above - below
        chance, outcome = (values - below) / gap, (codes - below) / gap
        bias.add(chance, outcome, values < 0, counted & (gap != 0))
        return torch.where(outcome > 0.5, above, below)

    def errors(self) -> Errors:
        if self._judge.reference is None:
            return NO_ERRORS
        return errors(
            self._decoded, self._judge.reference if self._nearer is None else self._nearer
        )

    def fault(self) -> Reason | None:
        misfits = next((part.reason() for part in (self._scales, self._codes) if part.count), None)
        if not self._decoded.isfinite().all():
            return Reason.of("not-finite", first=str(misfits or "it overflows"))
        return misfits or (self._bias.fault() if self._bias else None)


# As noise, these round toward zero and away from it.
_DIRECTED = torch.tensor(1.0), torch.tensor(0.0)
