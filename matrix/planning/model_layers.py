"""Which suite measures which layer of a model. A quantised checkpoint's formats decide."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from narrowbench.harness.records.cases import Shape
from narrowbench.harness.records.operations import int4
from narrowbench.harness.records.operations.description import Description
from narrowbench.matrix.catalog.inputs.shape_text import fits
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.layers import Layer, ModelShard
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.planning.selection import Selection


@dataclass(frozen=True)
class Taken:
    """A layer, as a suite runs it."""

    layer: Layer
    implied: dict[str, list[int | str]]  # The values of the suite's fields.
    only_ops: list[str] | None = None


def shares_of(selection: Selection) -> list[ModelShard]:
    return lookup.to_measure(selection.models, selection.tp_sizes, selection.ep_sizes)


def taken_by(suite: Suite, share: ModelShard, selection: Selection) -> list[Taken]:
    """Give the layers of a model that a suite measures.

    A suite that is named takes a checkpoint in another format as if it were unquantised.
    """
    runnable = [layer for layer in share.layers if _can_run(suite, layer, selection)]
    own = [layer for layer in runnable if _has_format(suite, layer)]
    if share.is_quantised and (own or not selection.suites):
        return [
            Taken(layer, _implied(suite, layer), suite.weight_only if layer.weight_only else None)
            for layer in own
        ]
    return [
        Taken(layer, _implied(suite, layer, but=("format", *int4.FIELDS))) for layer in runnable
    ]


def layer_shape(operation: Description, layer: Layer, tokens: int) -> Shape | None:
    if layer.experts and layer.top_k:
        sizes = {"n": layer.served_n, "k": layer.k, "experts": layer.experts, "top_k": layer.top_k}
        shape = {operation.axes[0]: tokens, **sizes}
        return shape if fits(shape, operation) else None
    return matrix_shape(operation, tokens, layer.n, layer.k)


def matrix_shape(operation: Description, tokens: int, outputs: int, inputs: int) -> Shape | None:
    """Give the shape for a linear layer's matrices. None if those do not give every axis."""
    shape = dict(zip(operation.weight or (), (outputs, inputs), strict=False))
    shape |= zip(operation.activations or (), (tokens, inputs), strict=False)
    return {axis: shape[axis] for axis in operation.axes} if fits(shape, operation) else None


def cautions(suites: dict[str, Suite], selection: Selection) -> list[str]:
    """Say where the run is not the whole of what a server would do with these models."""
    found: list[str] = []
    for share in shares_of(selection) if selection.models else []:
        found += _wrong_suites(suites, share, selection)
        found += _unmeasured(suites, share, selection)
        if share.unservable:
            found.append(f"warning: {share.name}: {share.unservable}")
        has_attention = any(suites[name].steps for name in selection.suites)
        if left_out := share.left_out + (share.attention_left_out if has_attention else []):
            found.append(f"{share.name}: left out {'; '.join(left_out)}")
    if not selection.models and max(selection.ep_sizes, default=1) > 1:
        found.append("this is one GPU's share of the experts; communication is left out")
    return list(dict.fromkeys(found))


def _wrong_suites(
    suites: dict[str, Suite], share: ModelShard, selection: Selection
) -> Iterator[str]:
    for name in selection.suites if share.is_quantised else []:
        layers = [taken.layer for taken in taken_by(suites[name], share, selection)]
        if layers and not any(_has_format(suites[name], layer) for layer in layers):
            formats = ", ".join(dict.fromkeys(layer.format for layer in layers))
            right = [
                other
                for other, suite in suites.items()
                if any(_can_run(suite, x, selection) and _has_format(suite, x) for x in layers)
            ]
            yield (
                f"warning: {share.name} cannot use the kernels of {name}, since those layers are "
                f"{formats}" + f"; {', '.join(right)} would fit them" * bool(right)
            )


def _unmeasured(suites: dict[str, Suite], share: ModelShard, selection: Selection) -> Iterator[str]:
    chosen = [suites[name] for name in selection.suites or suites]
    taken = {item.layer for suite in chosen for item in taken_by(suite, share, selection)}
    by_cause = defaultdict(list)
    for layer in (layer for layer in share.layers if layer not in taken):
        if not any(_can_run(suite, layer, selection) for suite in suites.values()):
            by_cause[f"no suite has the activation {layer.activation}"].append(layer.name)
        elif any(_can_run(suite, layer, selection) for suite in chosen):
            which = "none of these suites is" if selection.suites else "no suite is"
            by_cause[f"{which} for {layer.kind} layers in {layer.format}"].append(layer.name)
    for cause, names in by_cause.items():
        yield f"{share.name}: not measured, since {cause}: {', '.join(dict.fromkeys(names))}"


def _can_run(suite: Suite, layer: Layer, selection: Selection) -> bool:
    """Tell whether a suite can run a layer, in some format.

    --set may put another activation in place of one that the suite lacks.
    """
    is_set = any(text.strip().lower().startswith("activation") for text in selection.settings)
    has_activation = is_set or layer.activation in (None, *suite.fields.get("activation", ()))
    return bool(suite.m and has_activation and layer_shape(suite.operation, layer, 1))


def _has_format(suite: Suite, layer: Layer) -> bool:
    has_ops = not layer.weight_only or suite.weight_only != []
    return has_ops and layer.format in suite.weight_formats


def _implied(suite: Suite, layer: Layer, but: tuple[str, ...] = ()) -> dict[str, list[int | str]]:
    return {
        name: [value]
        for name, value in ({"format": layer.format} | layer.fields).items()
        if name in suite.fields and name not in but
    }
