"""The weight shapes of the built-in models."""

from matrix.config import load_models
from matrix.errors import UsageError


def default() -> str:
    return next(iter(load_models()))


def weights(names: list[str], tp_sizes: list[int]) -> list[tuple[int, int]]:
    """Give each (N, K) once. "all" names every model."""
    models = load_models()
    chosen = [found for name in names for found in _find(name, list(models))]
    return list(
        dict.fromkeys(
            _shard(model, weight, tp_size)
            for model in chosen
            for tp_size in tp_sizes
            for weight in models[model]
        )
    )


def _find(name: str, known: list[str]) -> list[str]:
    if name.lower() == "all":
        return known
    found = [model for model in known if name.lower() in model.lower()]
    if len(found) != 1:
        problem = "could be any of" if found else "is not one of"
        raise UsageError(f"--models: {name!r} {problem} {', '.join(found or known)}")
    return found


def _shard(model: str, weight: str, tp_size: int) -> tuple[int, int]:
    sizes = []
    for side, text in zip("KN", weight.split("x"), strict=True):
        size, parts = int(text.rstrip("*")), tp_size if text.endswith("*") else 1
        if size % parts:
            raise UsageError(
                f"--tp-sizes: {tp_size} does not divide {side} = {size} of the "
                f"{weight.replace('*', '')} weight of {model}"
            )
        sizes.append(size // parts)
    return sizes[1], sizes[0]
