"""Estimate a model under each engine, in each format, for each number of users."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.kv_formats import KV_FORMATS
from narrowbench.reports.analysis.advice.engines import EngineSpec
from narrowbench.reports.analysis.estimate.calibration import Accuracy, Calibration, StoredAdvice
from narrowbench.reports.analysis.estimate.model import WholeModel
from narrowbench.reports.analysis.estimate.server import Call, EstimatedServer
from narrowbench.reports.analysis.estimate.work import DENSE, EXPERTS, kernel_name

TP_SIZES = (1, 2, 4, 8, 16)
_FAR = 4  # Times the largest measured size, or the least.
USUAL_CACHES = ("bf16", "fp8")
NOTABLE_WAIT = 1.1  # As a factor on a rate.


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """An entry of `estimate --format json`. Bytes are those of each GPU."""

    gpu: str
    env: str
    tp_size: int
    ep_size: int  # Above 1 only where TP would cut through the experts' scales.
    format: str
    kv_format: str
    is_default: bool
    users: int
    fits: bool
    smallest_tp_size: int | None
    weight_bytes: int
    cache_bytes: int  # That these users need.
    reserve_bytes: int
    memory_bytes: int
    cache_tokens: int  # That the engine would have room for.
    cache_users: int  # The same, in users with this traffic.
    decode_us: float
    prefill_us: float
    tokens_per_second: float
    host_slowdown: float  # By which the waits for the host have divided that.
    weight_error: float | None
    cache_error: float | None
    accuracy: Accuracy | None


@dataclass(frozen=True, kw_only=True)
class EngineEstimate:
    env: str
    entries: list[Estimate]
    # The rest is of the checkpoint as it is, at the TP sizes that are shown.
    server_gpu: str
    borrowed: dict[str, str]  # The GPU that each such kernel was measured on.
    far: dict[tuple[str, str], tuple[int, int, int]]  # By kernel and axis: size, least and most.
    left_out: list[str]
    has_expert_overhead: bool
    lacks_longest: int | None  # The model's most tokens, if a usual cache cannot hold them.
    advice: list[StoredAdvice]

    @property
    def defaults(self) -> list[Estimate]:
        """Give the entries of the checkpoint as it is."""
        return [entry for entry in self.entries if entry.is_default]


@dataclass(frozen=True, kw_only=True)
class ModelEstimate:
    model: str
    gpu: str
    traffic: Traffic
    has_given_sizes: bool  # Of TP.
    engines: list[EngineEstimate]


def chosen(entries: list[Estimate]) -> Estimate:
    """Give, of one format and number of users, the entry with the fewest GPUs that fits."""
    return next((entry for entry in entries if entry.fits), entries[0])


def gains(entry: Estimate, default: Estimate) -> list[float]:
    """Give its rate over the default's, if they compare, and then that with no wait for the host.

    A flag can end the wait, so a gain that rests on it needs no other format.
    """
    if not (entry.fits and default.fits and entry.tp_size == default.tp_size):
        return []
    gain = entry.tokens_per_second / default.tokens_per_second
    waits = entry.host_slowdown / default.host_slowdown
    return [gain] + [gain * waits] * (max(waits, 1 / waits) > NOTABLE_WAIT)


def by_users(entries: Iterable[Estimate]) -> dict[int, list[Estimate]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.users].append(entry)
    return found


def by_formats(entries: list[Estimate]) -> dict[tuple[str, str], list[Estimate]]:
    """Give, by the weights' and the cache's format, the chosen entry for each number of users."""
    found = defaultdict(list)
    for entry in entries:
        found[entry.format, entry.kv_format].append(entry)
    return {pair: list(map(chosen, by_users(own).values())) for pair, own in found.items()}


@dataclass(frozen=True)
class Estimator:
    # By TP size and EP size. None if no engine could serve it so.
    share: Callable[[int, int], WholeModel | None]
    gpu: Calibration
    engines: Mapping[str, EngineSpec]  # By vendor.
    traffic: Traffic
    tp_sizes: list[int]  # If none, then 1 and the smallest that fits.

    def lacking(self, env: str) -> list[str]:
        """Name the kernels that the checkpoint needs, and that were not measured."""
        return self._server(env, self._whole).lacking()

    def engine(self, env: str, *, with_formats: bool = True) -> EngineEstimate:
        own = self._whole.format, self._whole.kv_format
        formats = dict.fromkeys([own, *(self._formats(env) if with_formats else ())])
        entries = [x for pair in formats for x in self._entries(env, *pair, is_default=pair == own)]
        defaults = by_users(x for x in entries if x.is_default).values()
        shown = [x for own in defaults for x in (own if self.tp_sizes else [chosen(own)])]
        shown = [x for x in shown if x.fits] or shown
        servers = [
            (x, self._server(env, m)) for x in shown if (m := self.share(x.tp_size, x.ep_size))
        ]
        return self._with_limits(env, entries, servers)

    @property
    def _whole(self) -> WholeModel:
        return next(self._shares(self.tp_sizes[0] if self.tp_sizes else 1))

    def _shares(self, tp_size: int) -> Iterator[WholeModel]:
        """Give the ways to share it among so many GPUs: with experts cut, and then kept whole."""
        return filter(None, (self.share(tp_size, size) for size in dict.fromkeys([1, tp_size])))

    def _server(self, env: str, model: WholeModel) -> EstimatedServer:
        fit = self.gpu.engines[env]
        return EstimatedServer(model, self.gpu, fit, self.engines[fit.vendor])

    def _formats(self, env: str) -> Iterator[tuple[str, str]]:
        model = self._whole
        kinds = (name.partition(" ") for name in self.gpu.engines[env].kernels)
        weights = [format for format, _, kind in kinds if kind in (DENSE, EXPERTS)]
        caches = USUAL_CACHES if model.attention else [model.kv_format]
        yield from ((format, cache) for cache in caches for format in [model.format, *weights])
        # The other cache formats were measured only on plain attention.
        fields = {name for layer in model.attention for name in layer.case}
        if fields and not fields & {"window", "sinks", "latent"}:
            yield from ((model.format, cache) for cache in KV_FORMATS)

    def _entries(
        self, env: str, format: str, cache: str, *, is_default: bool
    ) -> Iterator[Estimate]:
        def server_at(tp_size: int) -> EstimatedServer | None:
            models = (share.in_formats(format, cache) for share in self._shares(tp_size))
            model = next(filter(None, models), None)
            server = self._server(env, model) if model else None
            return server if server and not server.lacking() else None

        for users in self.traffic.users if server_at(self._whole.tp_size) else []:
            fitting = (n for n in TP_SIZES if (x := server_at(n)) and self._fits(x, users))
            smallest = next(fitting, None)
            for server in map(server_at, self.tp_sizes or sorted({1, smallest or 1})):
                if server:
                    entry = self._entry(env, server, users, smallest)
                    yield replace(entry, is_default=is_default)

    def _cache_bytes(self, server: EstimatedServer, users: int) -> int:
        length = self.traffic.prompt_tokens + self.traffic.output_tokens
        return round(users * server.cache.user_bytes(length))

    def _fits(self, server: EstimatedServer, users: int) -> bool:
        return self._cache_bytes(server, users) <= server.free_bytes

    def _entry(
        self, env: str, server: EstimatedServer, users: int, smallest: int | None
    ) -> Estimate:
        model, traffic, kernels = server.model, self.traffic, server.fit.kernels
        weights = {kernel_name(layer.format, layer.kind) for layer in model.layers}
        decodes = {name for name, case, _ in server.calls(1, 2, 2) if case.get("q") == 1}
        weight_error, cache_error = (
            None if None in errors else max(filter(None, errors), default=None)
            for errors in ([kernels[name].error for name in own] for own in (weights, decodes))
        )
        load = users, traffic.prompt_tokens, traffic.output_tokens
        rate = server.tokens_per_second(*load)
        return Estimate(
            gpu=self.gpu.gpu,
            env=env,
            tp_size=model.tp_size,
            ep_size=model.ep_size,
            format=model.format,
            kv_format=model.kv_format,
            is_default=False,
            users=users,
            fits=self._fits(server, users),
            smallest_tp_size=smallest,
            weight_bytes=model.weight_bytes,
            cache_bytes=self._cache_bytes(server, users),
            reserve_bytes=server.reserve_bytes,
            memory_bytes=self.gpu.memory_bytes,
            cache_tokens=server.cache_tokens,
            cache_users=max(0, server.free_bytes // max(1, self._cache_bytes(server, 1))),
            decode_us=round(server.decode_us(users, traffic.context), 1),
            prefill_us=round(server.prefill_us(traffic.prompt_tokens), 1),
            tokens_per_second=float(f"{rate:.4g}"),
            host_slowdown=round(server.tokens_per_second(*load, waits_for_host=False) / rate, 2),
            weight_error=weight_error,
            cache_error=cache_error,
            accuracy=server.fit.accuracy,
        )

    def _with_limits(
        self, env: str, entries: list[Estimate], shown: list[tuple[Estimate, EstimatedServer]]
    ) -> EngineEstimate:
        fit, most = self.gpu.engines[env], self._whole.most_tokens
        calls = [call for x, server in shown for call in self._block_calls(server, x.users)]
        cached = by_formats(entries).get((self._whole.format, "fp8"), [])
        usual = [*(x for x, _ in shown), *cached]
        is_short = any(x.fits and x.cache_tokens < (most or 0) for x in usual)
        sizes = {entry.tp_size for entry, _ in shown if entry.ep_size == 1}
        return EngineEstimate(
            env=env,
            entries=entries,
            server_gpu=fit.server.gpu,
            borrowed={
                name: gpu for name, _, _ in calls if (gpu := fit.kernels[name].borrowed_from)
            },
            far={
                (name, axis): (case[axis], *measured)
                for name, case, _ in calls
                for axis, measured in fit.kernels[name].sizes.items()
                if _is_far(axis, case[axis], *measured)
            },
            left_out=list(dict.fromkeys(x for _, server in shown for x in server.model.left_out)),
            has_expert_overhead=any(server.expert_overhead_bytes for _, server in shown),
            lacks_longest=most if is_short else None,
            advice=[
                item
                for item in self.gpu.advice
                if (item.model, item.env) == (self._whole.name, env) and item.tp_size in sizes
            ],
        )

    def _block_calls(self, server: EstimatedServer, users: int) -> list[Call]:
        """Give the calls but for the head's and the routers', which only whole servers have run."""
        ends = {(x.case["n"], x.case["k"]) for x in (server.model.head, *server.model.routers)}
        calls = server.calls(users, self.traffic.prompt_tokens, self.traffic.context)
        return [call for call in calls if (call[1].get("n"), call[1].get("k")) not in ends]


def _is_far(axis: str, size: int, least: int, most: int) -> bool:
    # A short context's attention is all fixed cost.
    return size > _FAR * most or (axis != "context" and _FAR * size < least)
