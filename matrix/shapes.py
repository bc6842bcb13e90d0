"""The shapes that a suite runs."""

import re

from harness.records.cells import Case
from matrix import models
from matrix.config import Suite
from matrix.errors import UsageError
from matrix.selection import MAX_DIMENSION, Selection


def parse_shape(text: str) -> Case:
    parts = re.split(r"\s*[xX\u00d7]\s*", text.strip())
    if len(parts) not in (2, 3) or not all(re.fullmatch(r"[0-9]{1,20}", part) for part in parts):
        raise UsageError(f"--shape {text!r} is not MxNxK or MxK, such as 64x7168x2048")
    sizes = [int(part) for part in parts]
    if not all(0 < size <= MAX_DIMENSION for size in sizes):
        raise UsageError(f"--shape {text!r}: each size must be from 1 to {MAX_DIMENSION}")
    return dict(zip("mnk" if len(sizes) == 3 else "mk", sizes, strict=True))


def dimensions(suite: Suite) -> list[str]:
    return list(parse_shape(suite.quick_shapes[0]))


def shapes_of(suite: Suite, selection: Selection) -> list[Case]:
    """Empty if the selection gives only shapes that are for other suites."""
    given = [parse_shape(text) for text in selection.shapes]
    shapes = [shape for shape in given if list(shape) == dimensions(suite)]
    if selection.models or selection.tp_sizes:
        shapes += _model_shapes(suite, selection) if suite.m else []
    elif not given:
        shapes = _built_in(suite, selection)
        if selection.ms:
            shapes = [shape | {"m": m} for m in selection.ms for shape in shapes if suite.m]
    return list({tuple(shape.values()): shape for shape in shapes}.values())


def activation_rows(suite: Suite, selection: Selection) -> list[int]:
    return selection.ms or ([suite.m[0], suite.m[-1]] if selection.quick else suite.m)


def _built_in(suite: Suite, selection: Selection) -> list[Case]:
    texts = suite.quick_shapes if selection.quick else suite.shapes
    texts = suite.cpu_shapes if selection.device == "cpu" else texts
    return [parse_shape(text) for text in texts] or _model_shapes(suite, selection)


def _model_shapes(suite: Suite, selection: Selection) -> list[Case]:
    """A cast gets the shapes of the activations that the weights multiply."""
    names = selection.models or [models.default()]
    wanted = dimensions(suite)
    return [
        {name: size for name, size in zip("mnk", (m, n, k), strict=True) if name in wanted}
        for n, k in models.weights(names, selection.tp_sizes or [1])
        for m in activation_rows(suite, selection)
    ]
