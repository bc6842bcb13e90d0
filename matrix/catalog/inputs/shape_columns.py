"""The columns of a shapes file: which axis a title names, and the size that a cell holds."""

import functools
import re
from collections import Counter
from collections.abc import Iterable

from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base.size_limits import MAX_DIMENSION
from narrowbench.matrix.catalog.inputs.text_tables import Columns, whole_number

_WITH_REMARK = re.compile(r"([^(\[]+)[(\[]([^)\]]*)[)\]]")
# Such a remark may be a unit, and then the cells are not the sizes themselves.
_UNIT = re.compile(r"\d|[/*%]|\b(ki?|log|bytes|blocks|tiles|thousands?|millions?)\b")


@functools.cache
def forms() -> list[tuple[str, ...]]:
    """Give the axes of each kind of shape, those of the most operations first."""
    counts = Counter(operation.axes for operation in descriptions().values())
    return [axes for axes, _ in counts.most_common()]


@functools.cache
def _by_letters() -> dict[str, str]:
    return {_letters(axis): axis for axes in forms() for axis in axes}


@functools.lru_cache(maxsize=1024)
def _letters(title: str) -> str:
    return re.sub(r"[\s_*`#\ufeff-]", "", title.lower())


def axes_of(titles: Iterable[str]) -> list[str | None]:
    """Give the axis that each title names. `N (out)` is n, unless another column is plainly n."""
    titles = list(titles)
    plain = [_by_letters().get(_letters(title)) for title in titles]
    remarked = [axis if axis not in plain else None for axis in map(_before_remark, titles)]
    return [first or second for first, second in zip(plain, remarked, strict=True)]


@functools.lru_cache(maxsize=1024)
def _before_remark(title: str) -> str | None:
    parts = _WITH_REMARK.fullmatch(title.strip().lower())
    return _by_letters().get(_letters(parts[1])) if parts and not _UNIT.search(parts[2]) else None


def shape_columns() -> Columns:
    return Columns(axes_of, forms())


def size_in(text: str, what: str) -> int:
    return whole_number(text, what, 1, MAX_DIMENSION)
