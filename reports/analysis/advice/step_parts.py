"""Where a server's step goes, from its trace."""

import re
import statistics
from collections.abc import Iterable, Mapping

from narrowbench.harness.records.results import Activity, Measurement

OTHER, WAITING = "other kernels", "waiting for the host"
PARTS = {"attention": "attention", "moe": "experts", "dense": "dense layers"}
# A step that lasts this many times as long as its kernels waits for the host.
_HOST_BOUND = 1.1
# For kernels that no lone layer launched: those of other tilings, and of layers that have no flag.
_LIKELY = {
    "attention": re.compile(
        r"flash(?!infer)|attn|attention|fmha|mla|PagedKV|_cache", re.IGNORECASE
    ),
    "moe": re.compile(r"moe|expert|grouped|matmul_ogs", re.IGNORECASE),
    "dense": re.compile(r"gemm|nvjet|matmul|marlin|machete", re.IGNORECASE),
}


def tokens_of(step: Measurement) -> int:
    return max(1, int(step.case.get("m", 1)) * int(step.case.get("q", 1)))


def device_us(step: Measurement) -> float:
    return max(sum(kernel.end_us - kernel.start_us for kernel in step.kernels), 1)


def waits_for_host(step: Measurement) -> bool:
    return (step.host_us or 0) > _HOST_BOUND * device_us(step)


def parts_of(step: Measurement, kinds: Mapping[str, str]) -> dict[str, float]:
    """Give the µs of each part. `kinds` has the kind of lone layer that launched a kernel."""
    parts = dict.fromkeys([*PARTS.values(), OTHER], 0.0)
    for kernel in step.kernels:
        likely = (kind for kind, pattern in _LIKELY.items() if pattern.search(kernel.name))
        kind = kinds.get(kernel.name) or next(likely, "")
        parts[PARTS.get(kind, OTHER)] += kernel.end_us - kernel.start_us
    # A prefill's wall time has the request's way there and back too.
    whole = statistics.median(step.samples_us) if step.case.get("q") == 1 else step.host_us or 0
    parts[WAITING] = max(0, whole - device_us(step))
    return {name: round(time_us, 1) for name, time_us in parts.items() if time_us}


def functions_of(kernels: Iterable[Activity]) -> set[str]:
    """Name the functions that were launched. A template's instances count as one."""
    return {re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", x.name).strip() for x in kernels}
