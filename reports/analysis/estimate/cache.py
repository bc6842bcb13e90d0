"""The memory that an engine's cache gives to one sequence of a model."""

import math
from collections import Counter
from dataclasses import dataclass

from narrowbench.harness.records.advice_request import AskedLayer
from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.reports.analysis.advice.engines import CacheLayout
from narrowbench.reports.analysis.estimate.model import WholeModel

_STATES = -1  # Beside the windows' sizes, as a kind of layer.
# Below this ratio of their numbers of layers, the largest kind sets the size of a group.
_ALIKE = 1.5


@dataclass(frozen=True)
class SequenceCache:
    model: WholeModel
    layout: CacheLayout

    @property
    def state_bytes(self) -> int:
        """Give the size of one sequence's state, in all linear attention or Mamba layers."""
        return self.model.state_elements * (self.model.state_itemsize or self.layout.state_itemsize)

    def user_bytes(self, length: int) -> float:
        """Give the memory that lets one more sequence run."""
        tokens = self._token_bytes(length, 0)
        if self.state_bytes and (share := self.layout.state_share):
            return max(tokens / (1 - share), self.layout.state_copies * self.state_bytes / share)
        return tokens + self._padding(_STATES) * self.state_bytes

    def reported_bytes(self, length: int, step_tokens: int) -> float:
        """Give what the engine counts for a sequence when it reports its capacity."""
        # A window's layers also keep the tokens of two steps that are under way.
        tokens = self._token_bytes(length, 2 * step_tokens)
        if self.state_bytes and (share := self.layout.state_share) and tokens:
            return tokens / (1 - share)
        return tokens + self._padding(_STATES) * self.layout.state_copies * self.state_bytes

    def _token_bytes(self, length: int, past_window: int) -> float:
        windows, total = list(map(_window, self.model.attention)), 0.0
        for layer, window in zip(self.model.attention, windows, strict=True):
            kept = min(length, window + past_window) if window else float(length)
            if window and (share := self.layout.window_share):
                kept = length if all(windows) else share * length
            total += self._padding(window) * _caches(layer) * kept * _one_token(layer)
        return total

    def _padding(self, kind: int) -> float:
        """Give the factor by which filling its last group adds to a kind's layers."""
        counts = Counter({_STATES: self.model.state_layers})
        for layer in self.model.attention:
            counts[_window(layer)] += _caches(layer)
        if not (self.layout.pads_groups and counts[kind]):
            return 1
        least, most = min((+counts).values()), max(counts.values())
        size = most if most < _ALIKE * least else least
        return size * math.ceil(counts[kind] / size) / counts[kind]


def _window(layer: AskedLayer) -> int:
    return int(layer.case.get("window", 0))


def _caches(layer: AskedLayer) -> int:
    return layer.count * int(layer.case["owns_cache"])


def _one_token(layer: AskedLayer) -> int:
    kv_heads, size = (int(layer.case[axis]) for axis in ("kv_heads", "head_dim"))
    is_latent = bool(layer.case.get("latent"))
    return KV_FORMATS[layer.format].token_bytes(kv_heads, size, is_latent=is_latent)
