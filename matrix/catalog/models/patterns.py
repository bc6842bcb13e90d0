"""Match a module's names with the names, globs and expressions in a quantisation config."""

import contextlib
import fnmatch
import re
import signal
import threading
from collections.abc import Iterable, Iterator

from narrowbench.matrix.base.errors import UsageError

# The largest real lists name each matrix of each expert, about 70,000 in all.
MOST_PATTERNS = 200_000
_MOST_SECONDS = 3


class Patterns:
    """A plain name or a glob matches whole steps of a path, so `gate` is not `gate_proj`."""

    def __init__(self, patterns: Iterable[str], place: str, *, covers_children: bool) -> None:
        self._covers_children = covers_children
        self._plain: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        globs = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(_compiled(pattern[3:], place))
            elif re.search(r"[*?[]", pattern):
                globs.append(fnmatch.translate(pattern))
            else:
                self._plain.add(pattern.removesuffix(".weight").strip("."))
        self._glob = re.compile("|".join(globs) or "(?!)")

    def match(self, names: list[str]) -> bool:
        return any(map(self._matches, names))

    def _matches(self, name: str) -> bool:
        for expression in self._expressions:
            try:
                if expression.match(name):
                    return True
            except TimeoutError as error:
                raise TimeoutError(expression.pattern) from error
        steps = name.split(".")
        ends = range(1, len(steps) + 1) if self._covers_children else [len(steps)]
        runs = [".".join(steps[start:end]) for end in ends for start in range(end)]
        return not self._plain.isdisjoint(runs) or any(map(self._glob.match, runs))


@contextlib.contextmanager
def time_limit(place: str) -> Iterator[None]:
    """Refuse a config whose patterns take seconds of CPU time: one may never finish."""
    if threading.current_thread() is not threading.main_thread():  # It gets no signals.
        yield
        return

    def stop(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        yield
    except TimeoutError as error:
        cause = f"; it was stopped in the expression '{str(error)[:80]}'" * bool(error.args)
        raise UsageError(
            f"{place}: matching its lists of modules takes over {_MOST_SECONDS} s{cause}"
        ) from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _compiled(expression: str, place: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{place}: {expression[:80]!r} is no regular expression: {error}"
        ) from error
