"""Match a block's modules with the names, globs and expressions in a quantisation config."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from narrowbench.matrix.base.errors import UsageError

_ROOTS = ["model.layers", "model.language_model.layers", "language_model.model.layers"]
_ROOTS += ["language_model.layers", "backbone.layers", "transformer.h"]
# What checkpoints call each parent of `parts.py`. The first is the usual name.
_PARENTS = {
    "self_attn": ("self_attn", "attn", "attention", "mixer"),
    "linear_attn": ("linear_attn",),
    "indexer": ("indexer",),
    "mamba": ("mamba", "mixer"),
    "mlp": ("mlp", "feed_forward", "ffn", "mixer"),
    "sparse": ("mlp", "block_sparse_moe", "feed_forward", "ffn", "moe", "mixer"),
    "moe": ("", "moe"),
    "shared_experts": ("shared_experts", "shared_expert", "share_expert", "shared_mlp"),
}


class Spelling:
    """A config does not say what its modules are called, but its lists give that away."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._text = "\n".join(patterns).replace("\\.", ".")
        self._words = set(re.findall(r"\w+", self._text))
        self._roots = [root for root in _ROOTS if root.rpartition(".")[0] + "." in self._text]

    def names(self, index: int, parent: str, module: str) -> list[str]:
        """Every name that this module may have. Its own names are set apart by |."""
        choices = [self._roots or _ROOTS[:1], [str(index)]]
        for options in map(_PARENTS.__getitem__, parent.split(".")):
            choices.append([name for name in options if name in self._words] or [options[0]])
        choices.append(module.split("|"))
        return [".".join(filter(None, path)) for path in itertools.product(*choices)]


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
        if any(expression.match(name) for expression in self._expressions):
            return True
        steps = name.split(".")
        ends = range(1, len(steps) + 1) if self._covers_children else [len(steps)]
        runs = [".".join(steps[start:end]) for end in ends for start in range(end)]
        return not self._plain.isdisjoint(runs) or any(map(self._glob.match, runs))


def _compiled(expression: str, place: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{place}: {expression[:80]!r} is no regular expression: {error}"
        ) from error
