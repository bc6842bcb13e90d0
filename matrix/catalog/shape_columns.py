"""The columns of a shapes file: which axis a title names, and the size that a cell holds."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from narrowbench.harness.records.operations import descriptions
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.limits import MAX_DIMENSION

_WITH_REMARK = re.compile(r"([^(\[]+)[(\[]([^)\]]*)[)\]]")
# Such a remark may be a unit, and then the cells are not the sizes themselves.
_UNIT = re.compile(r"\d|[/*%]|\b(ki?|log|bytes|blocks|tiles|thousands?|millions?)\b")


@functools.cache
def forms() -> list[tuple[str, ...]]:
    """The axes of each kind of shape, those of the most operations first."""
    counts = Counter(operation.axes for operation in descriptions().values())
    return [axes for axes, _ in counts.most_common()]


@functools.cache
def _by_letters() -> dict[str, str]:
    return {_letters(axis): axis for axes in forms() for axis in axes}


@functools.lru_cache(maxsize=1024)
def _letters(title: str) -> str:
    return re.sub(r"[\s_*`#\ufeff-]", "", title.lower())


def axes_of(titles: Iterable[str]) -> list[str | None]:
    """`N (out)` is n, unless another column is plainly n."""
    titles = list(titles)
    plain = [_by_letters().get(_letters(title)) for title in titles]
    remarked = [axis if axis not in plain else None for axis in map(_before_remark, titles)]
    return [first or second for first, second in zip(plain, remarked, strict=True)]


@functools.lru_cache(maxsize=1024)
def _before_remark(title: str) -> str | None:
    parts = _WITH_REMARK.fullmatch(title.strip().lower())
    return _by_letters().get(_letters(parts[1])) if parts and not _UNIT.search(parts[2]) else None


def names_a_shape(titles: Iterable[str]) -> bool:
    named = set(axes_of(titles))
    return any(named.issuperset(axes) for axes in forms())


def size_in(text: str, what: str) -> int:
    """A size is whole, so 4,096 and 4.096 can only be 4096. 4.000 could be 4 or 4000."""
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        whole = text[:-4]
        raise UsageError(f"{what}, which could be {whole} or {whole}000; write it plainly")
    if re.fullmatch(r"[1-9][0-9]{0,2}([.,'_\s\u2019])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,]0+)?", text):
        text = re.sub(r"\D", "", re.sub(r"[.,]0{1,2}$", "", text))
    if not re.fullmatch(r"\+?[0-9]{1,20}([.,][0-9]{0,20})?([eE]\+?[0-9]{1,2})?", text):
        raise UsageError(f"{what}, not a positive whole number")
    number = Decimal(text.replace(",", "."))
    if not 0 < number <= MAX_DIMENSION or number % 1:
        raise UsageError(f"{what}, not a whole number from 1 to {MAX_DIMENSION}")
    if int(number.as_tuple().exponent) > 0:
        raise UsageError(f"{what}, which has lost its last digits; write it plainly")
    return int(number)
