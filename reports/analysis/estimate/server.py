"""Estimate one engine's server for one model: its steps, its throughput and its memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from narrowbench.reports.analysis.advice.engines import EngineSpec
from narrowbench.reports.analysis.estimate.cache import SequenceCache
from narrowbench.reports.analysis.estimate.calibration import Calibration, EngineFit
from narrowbench.reports.analysis.estimate.model import WholeModel, bytes_of
from narrowbench.reports.analysis.estimate.work import attention_kind, kernel_name, work_of

# A prefill expands latent attention's keys and values, to about this size for each head.
_EXPANDED_HEAD = 160
# An engine's reserve was measured on a large GPU. On a small one, it takes smaller steps.
_MOST_RESERVED = 0.2
# After a rest, a GPU runs at full clocks for about this long before its power limit holds it back.
_BURST_US = 20_000
# Their lone layers leave out the cast, which reads each token twice: for its scale, and to cast it.
_SCALED_BY_TOKEN = ("fp8-channel", "int8-channel")
_SMALL_KERNELS = 5  # Of a usual block: two norms, the rotation, the activation and one more.

# A kernel, its case, and how often a step runs it.
Call = tuple[str, dict[str, Any], float]


@dataclass(frozen=True)
class EstimatedServer:
    model: WholeModel
    gpu: Calibration
    fit: EngineFit
    engine: EngineSpec

    def decode_us(self, users: float, context: float) -> float:
        return self._step_us(users, users) + self._attention_us(users, 1, context)

    def prefill_us(self, tokens: int) -> float:
        """Give the device's time for one prompt on an idle server."""
        unlimited = replace(self.fit, server=replace(self.fit.server, slowdown=1))
        rested_us = replace(self, fit=unlimited)._sustained_prefill_us(tokens)
        limited = max(0, 1 - _BURST_US / rested_us)
        return rested_us + limited * (self._sustained_prefill_us(tokens) - rested_us)

    def _sustained_prefill_us(self, tokens: int) -> float:
        steps = math.ceil(tokens / self.fit.server.step_tokens)
        return steps * self._step_us(tokens / steps, 1) + self._attention_us(1, tokens, tokens)

    def tokens_per_second(
        self, users: int, prompt: int, output: int, *, waits_for_host: bool = True
    ) -> float:
        """Give the rate for users who each send a new request as soon as the last is answered.

        While each gets one answer, the server runs a decode for each token, and reads each prompt.
        """
        server, context = self.fit.server, prompt + output // 2
        # Prompts come at random, and those that come during one step share the next.
        prefills = max(output * -math.expm1(-users / output), users * prompt / server.step_tokens)
        mixed = min(prefills, output) if self.engine.mixes_phases else 0
        prompts, decoding = users / prefills, users * mixed / prefills
        tokens = prompts * prompt + decoding
        prefill_us = self._step_us(tokens, prompts + decoding)
        prefill_us += prompts * self._attention_us(1, prompt, prompt)
        prefill_us += self._attention_us(decoding, 1, context) if decoding else 0
        steps = [(prefills, tokens, prefill_us)]
        steps.append((output - mixed, users, self.decode_us(users, context)))
        host_us = self.host_us if waits_for_host else 0
        total_us = sum(
            count * max(device_us, host_us * (size > server.captured_tokens))
            for count, size, device_us in steps
        )
        return 1e6 * users * output / total_us

    @property
    def host_us(self) -> float:
        """Give the host's time for a step that is not in a CUDA graph."""
        calls = [*self._products(1, 1), *self._attention(1, 2, 2)]
        launches = sum(count * self.fit.kernels[kernel].host_us for kernel, _, count in calls)
        server = self.fit.server
        block_us = server.format_host_us.get(self.model.format, server.host_block_us)
        return launches + self.model.blocks * block_us

    def calls(self, users: int, prompt: int, context: int) -> list[Call]:
        """Give those of a decode and of a prefill, as far as their kernels or sizes differ."""
        attention = [
            *self._attention(users, 1, context),
            *self._attention(1, max(2, prompt), prompt),
        ]
        return [*self._products(users, users), *attention]

    def lacking(self) -> list[str]:
        """Name the kernels that it needs, and that were not measured."""
        needed = dict.fromkeys(kernel for kernel, _, _ in self.calls(1, 2, 2))
        return [kernel for kernel in needed if kernel not in self.fit.kernels]

    @property
    def reserve_bytes(self) -> int:
        usual = min(self.fit.server.reserve_bytes, _MOST_RESERVED * self.gpu.memory_bytes)
        return round(usual + self.expert_overhead_bytes)

    @property
    def expert_overhead_bytes(self) -> float:
        shares = self.engine.expert_overheads.get(self.gpu.capability, {})
        experts = (layer for layer in self.model.layers if layer.kind == "moe")
        return sum(shares.get(layer.format, 0) * bytes_of(layer) for layer in experts)

    @property
    def free_bytes(self) -> int:
        """Give the memory that is left for the cache. It is negative if the weights do not fit."""
        return self.gpu.memory_bytes - self.model.weight_bytes - self.reserve_bytes

    @property
    def cache_tokens(self) -> int:
        """Give the cache's capacity as the engine reports it: for sequences of the most tokens."""
        length = self.model.most_tokens or self.fit.server.step_tokens
        each = self.cache.reported_bytes(length, self.fit.server.step_tokens)
        return max(0, round(length * self.free_bytes / max(1, each)))

    @property
    def cache(self) -> SequenceCache:
        return SequenceCache(self.model, self.engine.cache)

    def _step_us(self, tokens: float, sequences: float) -> float:
        """Give a step's time without its attention."""
        model, server = self.model, self.fit.server
        # A block's two norms each read and write the residual and one more BF16 row.
        moved = 16 * model.hidden * model.blocks
        dense = [layer for layer in model.layers if layer.kind == "dense"]
        cast = [layer for layer in dense if layer.format in _SCALED_BY_TOKEN]
        moved += sum(2 * layer.count * int(layer.case["n"]) for layer in dense)
        moved += sum(5 * layer.count * int(layer.case["k"]) for layer in cast)
        blocks = model.blocks + sum(layer.count for layer in cast) / _SMALL_KERNELS
        rest_us = tokens * moved / (1e3 * self.gpu.ceilings.gb_s)
        products_us = self._time_us(self._products(tokens, sequences))
        return products_us + blocks * server.block_us + rest_us

    def _attention_us(self, sequences: float, new: int, context: float) -> float:
        state_us = 2 * sequences * self.cache.state_bytes / (1e3 * self.gpu.ceilings.gb_s)
        return self._time_us(self._attention(sequences, new, context)) + state_us

    def _time_us(self, calls: Iterator[Call]) -> float:
        ceilings, total = self.gpu.ceilings, 0.0
        for kernel, case, count in calls:
            fit = self.fit.kernels[kernel]
            # One that leaves the tensor cores half idle stays under the power limit.
            slowdown = 1 + (self.fit.server.slowdown - 1) * max(0, min(1, 2 * fit.math_share - 1))
            tflops = ceilings.tflops_for(kernel) / slowdown
            total += count * fit.time_us(work_of(kernel, case), ceilings.gb_s, tflops)
        return total

    def _products(self, tokens: float, sequences: float) -> Iterator[Call]:
        for layer in self.model.weighted:
            rows = sequences if layer is self.model.head else tokens
            yield kernel_name(layer.format, layer.kind), {**layer.case, "m": rows}, layer.count

    def _attention(self, sequences: float, new: int, context: float) -> Iterator[Call]:
        for layer in self.model.attention:
            case: dict[str, Any] = {**layer.case, "m": sequences, "q": new}
            case["context"], format = max(new, context), layer.format
            if new > 1 and case.pop("latent", None):
                case |= {"kv_heads": case["heads"], "head_dim": _EXPANDED_HEAD}
                format = "bf16"
            yield kernel_name(format, attention_kind(case)), case, layer.count
