"""Weights that take long to build, kept for the next case that has the same."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
# A timed case's weights and its probe's. Smaller ones are quick to build again.
_MOST_KEPT, _FEWEST_ELEMENTS = 2, 1 << 24


class _Cache:
    def __init__(self) -> None:
        self.items: dict[Hashable, Any] = {}


_CACHE = _Cache()


def cached_weights(key: Hashable, elements: int, build: Callable[[], _Value]) -> _Value:
    if elements < _FEWEST_ELEMENTS:
        return build()
    if key not in _CACHE.items:
        if len(_CACHE.items) >= _MOST_KEPT:
            forget()
        _CACHE.items[key] = build()
    value: _Value = _CACHE.items[key]
    return value


def forget() -> None:
    """Drop the kept weights. Call this after a fault, since the kernel may have written to them."""
    _CACHE.items.clear()
