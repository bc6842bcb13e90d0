"""The vendors' known limits. A kernel that meets one is `ok`, and its time carries a mark.

Add one only with a script that shows it without narrowbench, and after reading its callers.
Names are stored in results, so an entry stays when its library is mended: give it `fixed_in`.
"""

import re
from dataclasses import dataclass

SCRIPT_FOLDER = "examples/vendor_faults"


@dataclass(frozen=True, kw_only=True)
class Bound:
    """How much precision a kernel may lose in a caveat's probes, beyond what any kernel may."""

    of_terms: float = 0.0  # As a share of the magnitudes of a sum's terms.
    absolute: float = 0.0
    # A cast may raise a smaller block scale to this, and a product may take it for zero.
    least_scale: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Caveat:
    name: str
    ops: tuple[str, ...]
    impls: tuple[str, ...]
    kernel: str | None = None  # How its name begins, where an engine's default may choose it.
    library: str
    releases: tuple[str, ...]  # In which it was seen, oldest first. It carries to later ones.
    since: str | None = None  # An older release, whose source has it too.
    fixed_in: str | None = None
    probes: tuple[str, ...]
    bound: Bound | None  # None for memory that is misread, where any answer may come.
    limit: str  # Follows the kernel's name in a sentence.
    script: str
    is_reachable: bool  # By a server that has not gone wrong already.
    reach: str  # Why, or how much it matters.

    @property
    def line(self) -> str:
        return f"{self.limit}. {self.reach}."

    def covers(self, op: str, impl: str, library: str | None, dispatched: str | None) -> bool:
        """Say whether it holds for a kernel. `library` is a name and a version."""
        name, _, version = (library or "").partition(" ")
        is_chosen = self.kernel and (dispatched or "").lower().startswith(self.kernel)
        is_mended = self.fixed_in and _release(version) >= _release(self.fixed_in)
        return bool(
            op in self.ops
            and (impl in self.impls or (impl.endswith("/default") and is_chosen))
            and name == self.library
            and _release(version) >= _release(self.since or self.releases[0])
            and not is_mended
        )

    def is_newer(self, library: str) -> bool:
        """Say whether this release came after all those in which the limit was seen."""
        return _release(library.partition(" ")[2]) > _release(self.releases[-1])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


def _slice(
    name: str,
    op: str,
    impls: tuple[str, ...],
    library: str,
    releases: tuple[str, ...],
    script: str,
    reach: str = "No server was found to give it one",
    fixed_in: str | None = None,
) -> Caveat:
    return Caveat(
        name=name,
        ops=(op,),
        impls=impls,
        library=library,
        releases=releases,
        fixed_in=fixed_in,
        probes=("strided-rows",),
        bound=None,
        limit="misreads activations that are a slice of a wider matrix",
        script=script,
        is_reachable=False,
        reach=reach,
    )


# The steps of Marlin's sums, under the probes' global scale of 1/8.
_MARLIN_STEP = 2.0**-17
_LEAST_NORMAL_E4M3 = 2.0**-6

CAVEATS = (
    _slice(
        "flashinfer-slice",
        "fp8-gemm",
        ("flashinfer/blockscale",),
        "flashinfer",
        ("0.6.12", "0.7.2", "0.7.8"),
        "strided_rows.py flashinfer",
        "vLLM copies a slice first, and SGLang's default does not call this kernel",
    ),
    _slice(
        "vllm-cutlass-slice",
        "fp8-gemm",
        ("vllm/cutlass",),
        "vllm",
        ("0.26.0",),
        "strided_rows.py vllm",
        fixed_in="0.36.0",
    ),
    _slice(
        "sglang-cutlass-slice",
        "fp8-gemm",
        ("sglang/cutlass",),
        "sgl_kernel",
        ("0.4.4",),
        "strided_rows.py sglang",
    ),
    _slice(
        "sglang-w8a8-slice",
        "w8a8-gemm",
        ("sglang/cutlass",),
        "sglang",
        ("0.5.23",),
        "strided_w8a8.py",
    ),
    _slice(
        "vllm-silu-slice",
        "silu-quant",
        ("vllm/triton", "vllm/unfused"),
        "vllm",
        ("0.36.0",),
        "strided_silu.py",
        "No caller in vLLM was found to give it one",
    ),
    Caveat(
        name="humming-bf16-sums",
        ops=("int4-gemm", "w8a16-gemm", "fp8-linear"),
        impls=("vllm/humming", "vllm/linear-humming"),
        kernel="humming",
        library="vllm",
        releases=("0.36.0",),
        probes=("long-sums", "cancelling-sums", "mixed-blocks"),
        bound=Bound(of_terms=2.0**-6),  # Four roundings to BF16, each at its worst.
        limit="adds the parts of a sum in BF16, which loses some precision",
        script="split_sums.py humming",
        is_reachable=True,
        reach="That happens in a server too, unless VLLM_BATCH_INVARIANT is set",
    ),
    Caveat(
        name="sglang-marlin-bf16-sums",
        ops=("moe",),
        impls=("sglang/marlin",),
        kernel="marlin",
        library="sglang",
        releases=("0.5.23",),
        probes=("cancelling-sums",),
        bound=Bound(of_terms=2.0**-11),  # The one small term, beside the 2^11 that cancel.
        limit="adds the parts of a sum in BF16, which loses some precision",
        script="split_sums.py sglang",
        is_reachable=True,
        reach="That happens in a server too, with INT4 and NVFP4 experts",
    ),
    Caveat(
        name="sglang-marlin-tiny-sums",
        ops=("nvfp4-w4a16-gemm",),
        impls=("sglang/marlin", "sglang/linear-marlin"),
        library="sglang",
        releases=("0.5.23",),
        probes=("wide-scales", "mixed-blocks", "every-code-of-a"),
        bound=Bound(absolute=_MARLIN_STEP),
        limit="rounds a BF16 sum to steps of 2^-14 times the global scale",
        script="small_sums.py",
        is_reachable=True,
        reach="That happens in a server too, but matters only for sums near zero",
    ),
    *(
        Caveat(
            name=f"{library}-marlin-tiny-scales",
            ops=("nvfp4-w4a16-gemm",),
            impls=impls,
            library=library,
            releases=(release,),
            since=since,
            probes=("subnormal-scales",),
            bound=Bound(least_scale=_LEAST_NORMAL_E4M3),
            limit="takes an NVFP4 block scale under 2^-6 for zero",
            script=f"small_scales.py {library}",
            is_reachable=True,
            reach="That happens in a server too, to a block 28,000 times smaller than the largest",
        )
        for library, release, since, impls in (
            ("vllm", "0.36.0", "0.26.0", ("vllm/marlin",)),
            ("sglang", "0.5.23", None, ("sglang/marlin", "sglang/linear-marlin")),
        )
    ),
    Caveat(
        name="vllm-scale-floor",
        ops=("silu-quant", "rms-norm-quant"),
        impls=("vllm/fused",),
        library="vllm",
        releases=("0.36.0",),
        since="0.26.0",
        probes=("tiny-blocks", "tiny-matrix", "huge-blocks", "spread-values", "mixed-blocks"),
        bound=Bound(least_scale=1 / (448 * 512)),
        limit="gives no block a scale under 4.4e-6, so tiny values lose precision",
        script="scale_floor.py",
        is_reachable=True,
        reach="That happens in a server too, to a block whose values are all under 0.002",
    ),
    Caveat(
        name="vllm-mla-unused-slots",
        ops=("attention", "bf16-attention"),
        impls=("vllm/flash-attn-mla",),
        kernel="flash_attn_mla",
        library="vllm",
        releases=("0.36.0",),
        probes=("unused-slots",),
        bound=None,
        limit="gives NaN if a page holds NaN after the sequence's last token",
        script="unused_slots.py",
        is_reachable=False,
        reach="A server starts from zeros, so that needs an earlier request that had NaN itself",
    ),
)
BY_NAME = {caveat.name: caveat for caveat in CAVEATS}
