"""The shapes that a suite runs."""

from dataclasses import dataclass, field, replace

from narrowbench.harness.records.cases import Shape
from narrowbench.matrix.catalog import models
from narrowbench.matrix.catalog.shape_text import fits
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.catalog.tensor_files import StoredTensor
from narrowbench.matrix.planning.selection import Selection


@dataclass(frozen=True)
class Shaped:
    """A shape, and the values of fields that go with it unless --set gives others."""

    shape: Shape
    implied: dict[str, list[int | str]] = field(default_factory=dict)


def shapes_of(suite: Suite, selection: Selection) -> list[Shaped]:
    """Empty if the selection gives only shapes that are for other suites."""
    axes = suite.operation.axes
    found = [Shaped(shape) for shape in selection.shapes if fits(shape, suite.operation)]
    if selection.models or selection.tp_sizes:
        found += map(Shaped, _model_shapes(suite, selection))
    elif not selection.shapes:
        found = _built_in(suite, selection)
        if selection.ms:
            found = [_at(item, axes[0], m) for m in selection.ms for item in found if suite.m]
    ordered = (replace(item, shape={axis: item.shape[axis] for axis in axes}) for item in found)
    return list({repr(item): item for item in ordered}.values())


def _at(item: Shaped, axis: str, size: int) -> Shaped:
    return replace(item, shape=item.shape | {axis: size})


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


def _built_in(suite: Suite, selection: Selection) -> list[Shaped]:
    if selection.device == "cpu" or selection.quick:
        shapes = suite.cpu_shapes if selection.device == "cpu" else suite.quick_shapes
        return list(map(Shaped, shapes or _model_shapes(suite, selection)))
    presets = [
        _at(Shaped(shape, preset.fields), suite.operation.axes[0], m)
        for preset in suite.presets
        for shape in preset.shapes
        for m in preset.m
    ]
    return [*map(Shaped, suite.shapes), *presets] or list(
        map(Shaped, _model_shapes(suite, selection))
    )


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
