"""The advice in words. `screen` is what a terminal shows, and `details` the rest."""

from collections.abc import Iterator

from narrowbench.reports.analysis.advice.findings import Advice, EngineAdvice
from narrowbench.reports.analysis.advice.memory import pipeline_stages
from narrowbench.reports.analysis.advice.server_gains import is_surely_faster, mean_rate
from narrowbench.reports.tables import advice_layers as layers
from narrowbench.reports.tables import advice_servers as servers
from narrowbench.reports.tables.advice_blocks import Block


def title(advice: Advice) -> str:
    sizes = (("TP", advice.tp_size), ("EP", advice.ep_size))
    shared = "".join(f", {name} {size}" for name, size in sizes if size > 1)
    return f"{advice.model}{shared}, on {advice.gpu or 'the CPU'}"


def fastest_first(advice: Advice) -> list[EngineAdvice]:
    return sorted(advice.engines, key=lambda engine: -mean_rate(engine.advised.served))


def screen(advice: Advice, engine: EngineAdvice) -> list[Block]:
    notes = [*_loading(advice), *servers.check_lines(engine), *layers.warnings(engine)]
    if engine.advised.served:
        answer = [*_against_the_others(advice, engine), *servers.answer(advice, engine)]
        return [*answer, *layers.formats_table(engine), [*notes, *servers.limits(advice, engine)]]
    if not any(item.steps for flag in engine.flags for item in flag.backends):
        return layers.without_times(engine)
    return [
        *_too_large(advice),
        *layers.estimate(engine),
        *layers.formats_table(engine),
        [servers.why_none(engine), *notes, *layers.verdicts(engine)],
        *servers.cut_engines_table(engine),
    ]


def details(engine: EngineAdvice) -> list[Block]:
    if not engine.advised.served:
        return layers.details(engine)
    verdicts: list[Block] = ["As lone layers:", layers.verdicts(engine)]
    return [*servers.details(engine), *verdicts, *layers.details(engine)]


def _against_the_others(advice: Advice, engine: EngineAdvice) -> Iterator[str]:
    first, *others = (item for item in fastest_first(advice) if item.advised.served)
    if others and engine is first:
        own, next_best = first.advised.served, others[0].advised.served
        lead = mean_rate(own) / mean_rate(next_best)
        doubt = "" if is_surely_faster(own, next_best) else f" That is {servers.WITHIN_NOISE}."
        yield f"This engine gave {lead:.2f} times the tokens a second of {others[0].env}.{doubt}"


def _loading(advice: Advice) -> Iterator[str]:
    if advice.needs_path:
        yield "Put the model's path in place of its name."
    if advice.needs_own_code:
        yield (
            "--trust-remote-code lets the server run Python that comes with the model, with all "
            "of your rights. The model does not load without it, so read that code first."
        )


def _too_large(advice: Advice) -> Iterator[str]:
    weights, memory = advice.model_bytes, advice.memory_bytes
    if memory and pipeline_stages(weights, memory) > 1:
        yield (
            f"This model does not fit at TP {advice.tp_size}: its weights take at least "
            f"{weights / 2**30:.1f} GiB of each GPU, which has {memory / 2**30:.1f}. With "
            "more GPUs in a pipeline, the layers and this advice stay the same, so add the "
            "engine's flag for pipeline parallelism. For a larger TP, ask again with --tp-sizes."
        )
