"""The shapes that a suite runs."""

from narrowbench.harness.records.cases import Shape
from narrowbench.matrix.catalog import models
from narrowbench.matrix.catalog.shape_text import fits
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.catalog.tensor_files import StoredTensor
from narrowbench.matrix.planning.selection import Selection


def shapes_of(suite: Suite, selection: Selection) -> list[Shape]:
    """Empty if the selection gives only shapes that are for other suites."""
    axes = suite.operation.axes
    shapes = [shape for shape in selection.shapes if fits(shape, suite.operation)]
    if selection.models or selection.tp_sizes:
        shapes += _model_shapes(suite, selection)
    elif not selection.shapes:
        shapes = _built_in(suite, selection)
        if selection.ms:
            shapes = [shape | {axes[0]: m} for m in selection.ms for shape in shapes if suite.m]
    distinct = dict.fromkeys(tuple(shape[axis] for axis in axes) for shape in shapes)
    return [dict(zip(axes, sizes, strict=True)) for sizes in distinct]


def tensor_shapes(suite: Suite, selection: Selection, tensor: StoredTensor) -> list[Shape]:
    """The tensor is the weight, if the operation has one, and otherwise its activations."""
    if suite.operation.weight is None:
        return _layer_shapes(suite, [tensor.rows], 0, tensor.columns)
    if tensor.is_activations:
        return []
    tokens = [tensor.activations.rows] if tensor.activations else _tokens(suite, selection)
    return _layer_shapes(suite, tokens, tensor.rows, tensor.columns)


def _tokens(suite: Suite, selection: Selection) -> list[int]:
    return selection.ms or (suite.m[:1] + suite.m[-1:] if selection.quick else suite.m)


def _built_in(suite: Suite, selection: Selection) -> list[Shape]:
    shapes = suite.quick_shapes if selection.quick else suite.shapes
    shapes = suite.cpu_shapes if selection.device == "cpu" else shapes
    return shapes or _model_shapes(suite, selection)


def _model_shapes(suite: Suite, selection: Selection) -> list[Shape]:
    if not suite.m:
        return []
    weights = models.weights(selection.models or [models.default()], selection.tp_sizes or [1])
    return [
        shape
        for outputs, inputs in weights
        for shape in _layer_shapes(suite, _tokens(suite, selection), outputs, inputs)
    ]


def _layer_shapes(suite: Suite, tokens: list[int], outputs: int, inputs: int) -> list[Shape]:
    """Of a linear layer's matrices. There are none if those do not give every axis."""
    operation = suite.operation
    weight = dict(zip(operation.weight or (), (outputs, inputs), strict=False))
    shapes = (
        weight | dict(zip(operation.activations or (), (count, inputs), strict=False))
        for count in tokens
    )
    return [
        {axis: shape[axis] for axis in operation.axes} for shape in shapes if fits(shape, operation)
    ]
