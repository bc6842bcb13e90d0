"""Shapes and layouts beside the timed ones."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_is_leaf, tree_unflatten

from narrowbench.harness.adapters import Needs
from narrowbench.harness.base.poison import poison_outputs
from narrowbench.harness.operations.problem import Problem
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import NotAMultipleError

# In elements, on both sides of each row. It keeps every alignment.
_MARGIN = 128


def fitted(case: Case, needs: Needs, build: Callable[[Case], Problem]) -> tuple[Case, Problem]:
    """Build the nearest case that the operation and the implementation both take."""
    wanted, multiples = case, dict[str, int]()
    while True:
        try:
            needs.require_case(case)
            return case, build(case)
        except NotAMultipleError as unmet:
            multiples[unmet.axis] = math.lcm(multiples.get(unmet.axis, 1), unmet.multiple)
            sizes = {axis: max(1, int(wanted[axis]) // n) * n for axis, n in multiples.items()}
            case = {**wanted, **sizes}


def with_strided_rows(problem: Problem) -> Problem:
    """Make the live operand a slice of a wider matrix, with NaN on both sides."""
    live = problem.live_operand
    poison_outputs(wide := live.new_empty(*live.shape[:-1], live.shape[-1] + 2 * _MARGIN))
    view = wide[..., _MARGIN:-_MARGIN].copy_(live)
    if (inputs := _swapped(problem.inputs, live, view)) is problem.inputs:
        raise TypeError("`inputs` must hold `live_operand`, in a dataclass, tuple, list or dict")
    return dataclasses.replace(problem, inputs=inputs, live_operand=view)


def _swapped(inputs: Any, old: Tensor, new: Tensor) -> Any:
    """Give `inputs` with `new` in place of `old`, or `inputs` itself if it does not hold `old`."""
    if dataclasses.is_dataclass(inputs) and not isinstance(inputs, type):
        fields = _swapped(vars(inputs), old, new)
        return inputs if fields is vars(inputs) else dataclasses.replace(inputs, **fields)
    if tree_is_leaf(inputs):
        return new if inputs is old else inputs
    leaves, structure = tree_flatten(inputs)
    swapped = [_swapped(leaf, old, new) for leaf in leaves]
    return inputs if all(map(operator.is_, leaves, swapped)) else tree_unflatten(swapped, structure)
