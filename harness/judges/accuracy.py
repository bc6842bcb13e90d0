"""Distances between an output and its reference."""

import math
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from narrowbench.harness.base.inputs import hashed_vector, rows_per_chunk
from narrowbench.harness.records import sketch
from narrowbench.harness.records.reasons import Reason

# As a divisor, it leaves an exact zero at zero, and makes any other error 1 or more.
_SMALLEST_FLOAT32 = 2.0**-149


@dataclass(frozen=True)
class Errors:
    """Relative errors, or the limits on them."""

    whole: float
    row: float
    element: float

    def excess_over(self, limits: "Errors") -> Reason | None:
        for what, error, limit in (
            ("kernel error", self.whole, limits.whole),
            ("error of the worst row", self.row, limits.row),
            ("error of the worst element", self.element, limits.element),
        ):
            if not math.isfinite(error):
                return Reason("not-finite")
            if error > limit:
                shown = {"error": float(f"{error:.3g}"), "limit": float(f"{limit:.3g}")}
                return Reason.of("over-limit", measure=what, **shown)
        return None

    def times(self, factor: float) -> "Errors":
        return Errors(self.whole * factor, self.row * factor, self.element * factor)


NO_ERRORS = Errors(0.0, 0.0, 0.0)


def worst(found: list[Errors]) -> Errors:
    """Combine the errors of several outputs. NaN is kept."""
    return Errors(*torch.tensor(list(map(astuple, found)), dtype=torch.float64).amax(0).tolist())


def _chunks(first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
    step = rows_per_chunk(first.shape[1])
    return list(zip(first.split(step), second.split(step), strict=True))


def _ratio(error: Tensor, size: Tensor) -> Tensor:
    """Divide, taking an exact zero as right even where the reference is zero."""
    return torch.where(error == 0, error, error / size)


def errors(output: Tensor, reference: Tensor) -> Errors:
    row_errors, row_norms, element_errors = [], [], []
    for found, expected in _chunks(output, reference):
        expected = expected.float()
        residual = found.float() - expected
        row_errors.append(torch.linalg.vector_norm(residual, dim=1))
        row_norms.append(torch.linalg.vector_norm(expected, dim=1))
        # A sum that cancels to near zero is judged on the scale of its row.
        typical = row_norms[-1][:, None] / math.sqrt(reference.shape[1])
        residual /= expected.abs().clamp_min_(typical.clamp_min_(_SMALLEST_FLOAT32))
        element_errors.append(torch.linalg.vector_norm(residual, ord=math.inf))
    error, norm = torch.cat(row_errors).double(), torch.cat(row_norms).double()
    whole, row = _ratio(error.norm(), norm.norm()), _ratio(error, norm).max()
    return Errors(*torch.stack([whole, row, torch.stack(element_errors).max()]).tolist())


def worst_place(output: Tensor, reference: Tensor) -> tuple[int, int]:
    """Find the element with the largest error on the scale of its row. NaN counts as largest."""
    distances, columns = [], []
    for found, expected in _chunks(output, reference):
        distance, column = (found.double() - expected).abs_().nan_to_num_(math.inf).max(dim=1)
        distances.append(_ratio(distance, expected.double().norm(dim=1)))
        columns.append(column)
    row = int(torch.cat(distances).argmax())
    return row, int(torch.cat(columns)[row])


def _squared_norm(x: Tensor) -> Tensor:
    row_norms: Tensor = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)
    return row_norms.double().square().sum()


def calc_diff(x: Tensor, y: Tensor) -> float:
    """Give DeepGEMM's measure, 1 - 2<x,y> / (|x|^2 + |y|^2), in a form that does not cancel."""
    distance = torch.stack([_squared_norm(a.float() - b.float()) for a, b in _chunks(x, y)]).sum()
    return _ratio(distance, _squared_norm(x) + _squared_norm(y)).item()


def residual_sketch(output: Tensor, reference: Tensor) -> str:
    residual = (output.float() - reference.float()).flatten()
    residual = torch.nn.functional.pad(residual, (0, -len(residual) % sketch.BUCKETS))
    groups = residual.view(-1, sketch.BUCKETS)
    signs = (hashed_vector(len(groups), "sketch", output.device) & 1) * 2 - 1
    sums = groups.mul_(signs[:, None]).sum(dim=0)
    return sketch.encode(_ratio(sums, _squared_norm(reference).sqrt()).tolist())
