"""A whole expert layer: two products with an activation between them, and a weighted sum."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from narrowbench.harness.base.inputs import gaussian
from narrowbench.harness.formats.weights import FORMATS, WeightFormat, quantize_weights, stacked
from narrowbench.harness.judges import Judge
from narrowbench.harness.judges.accuracy import Errors, errors
from narrowbench.harness.judges.dense import DenseJudge
from narrowbench.harness.operations import routing
from narrowbench.harness.operations.draws import normal_like
from narrowbench.harness.operations.expert_probes import ExpertProbes
from narrowbench.harness.operations.expert_reference import Experts, MoeInputs
from narrowbench.harness.operations.operands import dtype_of, weight_format
from narrowbench.harness.operations.problem import InputChange, Problem
from narrowbench.harness.operations.weight_cache import cached_weights
from narrowbench.harness.records.cases import Case
from narrowbench.harness.records.cells import UnmetNeedError, require_multiples

# Kernels for one checkpoint differ in whether and how they quantise the activations, and some
# requantise the weights. All that counts as kernel error, so these limits would hide a dropped
# expert. The probes, whose answers are exact, do not.
_IN_BF16, _IN_FP8, _IN_FP4 = (
    Errors(0.016, 0.03, 0.12),
    Errors(0.09, 0.16, 0.8),
    Errors(0.25, 0.45, 2),
)
_LIMITS = {"bf16": _IN_BF16, "int4": _IN_BF16, "nvfp4": _IN_FP4}
_MATH = {"e4m3": "fp8", "e2m1": "fp4"}
# Powers of two times E4M3's largest value, beyond what either product's input reaches.
_INPUT_LIMITS = (7.0, 112.0)
_SAMPLED_TOKENS = 64


def moe(case: Case, device: torch.device) -> Problem:
    name, activation = str(case.get("format", "bf16")), str(case.get("activation", "silu"))
    m, n, k, local, top_k = (int(case[axis]) for axis in ("m", "n", "k", "experts", "top_k"))
    form, dtype = weight_format(name, case), dtype_of(case)
    whole, multiple = local * int(case["ep_size"]), math.lcm(16, form.block[1] or 1)
    require_multiples(case, {"n": multiple, "k": multiple})
    if top_k > whole:
        raise UnmetNeedError(f"needs top_k to be at most the {whole} experts; it is {top_k}")

    key = form, activation, local, n, k, device
    experts, loss = cached_weights(key, local * n * k, lambda: _gaussian_experts(*key))
    chosen = routing.timed_routing(str(case["routing"]), m, top_k, whole, device)
    inputs = MoeInputs(gaussian(m, k, "a", device).to(dtype), chosen, experts)

    def judge_of(x: Tensor, routed: routing.Routing = chosen) -> Judge:
        reference = replace(inputs, routing=routed).answer(x)[0]
        return DenseJudge(reference, dtype, _LIMITS.get(name, _IN_FP8))

    def renew(generator: Generator) -> InputChange:
        x, routed = normal_like(inputs.x, generator), chosen.redrawn(generator)
        return InputChange(x, judge_of(x, routed), chosen.becoming(routed))

    counts = chosen.counts()[:local]
    weight_bytes = sum(tensor.nbytes for tensor in experts.tensors)
    idle_experts, idle_tokens = int((counts == 0).sum()), int((chosen.ids >= local).all(1).sum())
    return Problem(
        inputs=inputs,
        operands=inputs.operands,
        judge=judge_of(inputs.x),
        live_operand=inputs.x,
        draw=partial(normal_like, inputs.x),
        judge_of=judge_of,
        renew=renew,
        reorder=lambda generator: chosen.becoming(chosen.with_tokens_shuffled(generator)),
        probes=ExpertProbes(inputs).probes(),
        flops=6 * int(counts.sum()) * n * k,
        unread_bytes=weight_bytes // local * idle_experts + inputs.x[0].nbytes * idle_tokens,
        math_dtype=_MATH.get(form.element, "bf16"),
        format_error=loss,
        weight_bytes=0 if name == "bf16" else weight_bytes,
    )


def _gaussian_experts(
    own: WeightFormat, activation: str, count: int, n: int, k: int, device: torch.device
) -> tuple[Experts, float]:
    """Make Gaussian experts, and give what quantising them costs, as measured on the first."""
    has_biases = activation == "gpt-oss"

    def matrix(part: str, expert: int) -> Tensor:
        rows, columns = (2 * n, k) if part == "w13" else (k, n)
        # Each product keeps its input's size, but gpt-oss's first must reach the clamps.
        gain = 2.0 ** -round(math.log2(columns) / 2) * (2 if has_biases and part == "w13" else 1)
        return gaussian(rows, columns, f"{part}/{expert}", device).mul_(gain)

    def layer(form: WeightFormat, experts: int) -> Experts:
        w13, w2 = (
            stacked(quantize_weights(matrix(part, expert), form) for expert in range(experts))
            for part in ("w13", "w2")
        )
        plain = Experts(w13, w2, activation, _INPUT_LIMITS)
        if not has_biases:
            return plain
        first, second = (gaussian(experts, size, f"bias/{size}", device) for size in (2 * n, k))
        return replace(plain, w13_bias=first, w2_bias=second)

    experts, x = layer(own, count), gaussian(_SAMPLED_TOKENS, k, "a", device)
    first = experts[torch.zeros(1, dtype=torch.long, device=device)]
    unquantised = layer(FORMATS["bf16"], 1)
    return experts, errors(first.apply(x[None])[0], unquantised.apply(x[None])[0]).whole
