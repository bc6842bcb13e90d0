"""The shapes that a suite runs."""

from dataclasses import dataclass, field, replace

from narrowbench.harness.records.cases import Shape
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs.shape_text import fits
from narrowbench.matrix.catalog.inputs.tensor_files import StoredTensor
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.planning.model_layers import layer_shape, matrix_shape, shares_of, taken_by
from narrowbench.matrix.planning.selection import Selection


@dataclass(frozen=True)
class Shaped:
    """A shape, and the values of fields that go with it unless --set gives others."""

    shape: Shape
    implied: dict[str, list[int | str]] = field(default_factory=dict)
    only_ops: list[str] | None = None
    only_impl: str | None = None  # A glob.


def shapes_of(suite: Suite, selection: Selection) -> list[Shaped]:
    """Give the shapes that a suite runs.

    Empty if the selection gives only shapes that are for other suites.
    """
    axes = suite.operation.axes
    found = [Shaped(shape) for shape in selection.shapes if fits(shape, suite.operation)]
    from_models = selection.models or selection.tp_sizes
    if not from_models and not selection.shapes:
        found = _built_in(suite, selection)
        if selection.ms:
            found = [
                _at(item, axes[0], m)
                for m in selection.ms
                for item in found
                if suite.m or suite.steps
            ]
    if selection.ep_sizes and "ep_size" in suite.fields:
        # An engine's own layers, as with a fused shared expert, are not those that it has under EP.
        found = [item for item in found if not item.only_impl]
        found = [_one_rank(item, size) for size in selection.ep_sizes for item in found]
    if from_models:
        found += _model_shapes(suite, selection)
    ordered = (replace(item, shape={axis: item.shape[axis] for axis in axes}) for item in found)
    return list({repr(item): item for item in ordered}.values())


def _one_rank(item: Shaped, ep_size: int) -> Shaped:
    if (experts := item.shape["experts"]) % ep_size:
        raise UsageError(f"--ep-sizes: {ep_size} does not divide {experts} experts")
    share = _at(item, "experts", experts // ep_size)
    return replace(share, implied=item.implied | {"ep_size": [ep_size]})


def _at(item: Shaped, axis: str, size: int) -> Shaped:
    return replace(item, shape=item.shape | {axis: size})


def tensor_shapes(suite: Suite, selection: Selection, tensor: StoredTensor) -> list[Shape]:
    """Give the shapes at which a suite runs a user's tensor.

    The tensor is the weight, if the operation has one, and otherwise its activations.
    """
    if own := suite.operation.tensor_shapes:
        return own(tensor.name, tensor.rows, tensor.columns)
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
        return list(map(Shaped, shapes)) or _model_shapes(suite, selection)
    presets = [
        _at(Shaped(shape, preset.fields, only_impl=preset.impls), suite.operation.axes[0], m)
        for preset in suite.presets
        # Such a preset is one engine's own layer, which other values would no longer be.
        if not (preset.impls and selection.settings)
        for shape in preset.shapes
        for m in preset.m
    ]
    return [*map(Shaped, suite.shapes), *presets] or _model_shapes(suite, selection)


def _attention_shapes(suite: Suite, selection: Selection) -> list[Shaped]:
    """Give each attention layer of the models at each of the suite's steps."""
    shares = shares_of(replace(selection, models=selection.models or suite.models))
    steps = [suite.steps[0], suite.steps[-1]] if selection.quick else suite.steps
    if selection.ms:  # It counts the sequences of a decode.
        steps = [(m, q, context) for m in selection.ms for _, q, context in steps if q == 1]
    return [
        Shaped(
            dict(zip(suite.operation.axes, step, strict=False)) | layer.sizes,
            {name: [value] for name, value in layer.fields.items()},
        )
        for share in shares
        for layer in share.attention
        for step in steps
        if step[1] == 1 or not layer.latent  # MLA's prefill is other work.
    ]


def _model_shapes(suite: Suite, selection: Selection) -> list[Shaped]:
    if suite.steps:
        return _attention_shapes(suite, selection)
    return [
        Shaped(shape, taken.implied, taken.only_ops)
        for share in (shares_of(selection) if suite.m else [])
        for taken in taken_by(suite, share, selection)
        for tokens in _tokens(suite, selection)
        if (shape := layer_shape(suite.operation, taken.layer, tokens))
    ]


def _layer_shapes(suite: Suite, tokens: list[int], outputs: int, inputs: int) -> list[Shape]:
    shapes = (matrix_shape(suite.operation, count, outputs, inputs) for count in tokens)
    return list(filter(None, shapes))
