"""Why a cell has no time: a code with fields. Code reads those, and only people read the sentence.

Codes are stored, so one is never renamed or removed. docs/results.md lists them.
"""

import math
from dataclasses import dataclass, field

Value = str | int | float

_NEEDS = {
    "other-gpu": "needs compute capability {needed}; this GPU is {found}",
    "other-gpu-in-release": (
        "in {library} this kernel needs compute capability {needed}; this GPU is {found}"
    ),
    "no-gpu": "needs compute capability {needed}; this is a CPU run",
    "not-a-multiple": "needs {axis} to be a multiple of {needed}; it is {found}",
    "other-value": "needs {name} to be {needed}; it is {found}",
    "old-driver": "needs a newer driver: the wheel has this kernel only as PTX from a later CUDA",
    "not-prebuilt": (
        "needs a module that FlashInfer has not prebuilt, and FLASHINFER_DISABLE_JIT is set"
    ),
    "no-cubins": "needs FlashInfer's cubins, which this environment could not fetch",
    "engine-refuses": "the engine refuses: {message}",
    "other-kernel": "with {flag} {value}, the engine runs {kernel} here",
    "unsupported": "{message}",
}
_FAULTS = {
    "not-finite": "the output holds NaN or infinity, or was not written; {first}",
    "over-limit": "{measure} is {error}; the limit is {limit}; {first}",
    "wrong-values": "{count} of {total} values are wrong; {first}",
    "wrong-scales": "{count} of {total} scales are wrong, {first}",
    "wrong-codes": "{count} of {total} codes are wrong, {first}",
    "wrong-padding": (
        "{count} of {total} bytes of the scales' padding are wrong or were not written; the first "
        "is {found}, and should be 0"
    ),
    "wrong-global-scale": "the global scale is {found}, not {needed}",
    "biased-rounding": (
        "rounding is biased: values that should round away from zero {needed}% of the time did so "
        "{found}% of the time"
    ),
    "wrong-form": "{what} is {found}, not {needed}",
    "scattered-blocks": "the values of each block do not lie together in memory",
    "wrong-strides": "the scales have strides {found}, and should be {needed}",
    "late-output": (
        "the outputs were still being written when the call had returned; it must wait for its own "
        "streams and threads"
    ),
    "out-of-bounds": (
        "it writes past the end of a tensor of shape {tensor}: {count} of the bytes behind it "
        "changed, from byte {first} on"
    ),
    "changed-inputs": "the kernel changed its inputs",
    "cached": "it does less work for inputs that it has seen: {known}, against {new} for new ones",
    "works-ahead": "it combines the activations' scales with the weights before the timed call",
    "left-setting": "it leaves {name} changed for other code",
    "overrides-operator": "it overrides torch's operator {name}",
    "replaces-function": "it replaces {name} while it is being timed",
    "raised": "it fails with {message}",
    "wrong": "{message}",
}
_ERRORS = {
    "not-reached": "no result: the run stopped before this cell",
    "server-failed": "the server stopped: {message}",
    "worker-died": "the worker ended with {ending}{last_output}",
    "timeout": "no result within {seconds} s; --timeout sets the limit",
    "rounds-differ": "its rounds differ in inputs or method",
    "error": "{message}",
}
SENTENCES = _NEEDS | _FAULTS | _ERRORS
# The values of the field `step`. Any reason may also have the fields that `__str__` reads.
STEPS = {
    "first-call": "before timing, in the first call: ",
    "fresh-before": "before timing, stale or wrong once an operand had changed in place: ",
    "last-timed-call": "in the last timed call: ",
    "fresh-after": "after timing, stale or wrong once an operand had changed in place: ",
    "probe": "probe {probe} at {shape}: ",
    "died-in-probe": "in the probe {probe}, ",
}
_CONTEXT = {"call": "in call {call}: ", "output": "{output}: "}
# Whose fault a wrong result is, by the field that says so.
_BLAME = {
    "unproven_on": (
        "This adapter is not yet proven on compute capability {unproven_on}, so the fault may be "
        "narrowbench's."
    ),
    "known_fault": "That is a known fault: it {known_fault}. narrowbench's {script} shows it.",
}
OTHER_GPU = ("other-gpu", "other-gpu-in-release", "no-gpu")
# The GPU could run these kernels, if the host had something more.
OF_THE_HOST = ("old-driver", "not-prebuilt", "no-cubins")


@dataclass(frozen=True, slots=True)
class Reason:
    code: str
    fields: dict[str, Value] = field(default_factory=dict)

    @classmethod
    def of(cls, code: str, /, **fields: Value) -> "Reason":
        return cls(code).adding(**fields)

    def adding(self, **fields: Value) -> "Reason":
        """Give the reason with further fields. JSON has no NaN, so that becomes text."""
        stored = {name: _storable(value) for name, value in fields.items()}
        return Reason(self.code, self.fields | stored)

    def without(self, *names: str) -> "Reason":
        return Reason(self.code, {k: v for k, v in self.fields.items() if k not in names})

    def __hash__(self) -> int:
        return hash((self.code, frozenset(self.fields.items())))

    def __str__(self) -> str:
        """Write the sentence. A code or a field that this release lacks raises KeyError."""
        fields = {k: f"{v:.6g}" if isinstance(v, float) else v for k, v in self.fields.items()}
        step = STEPS[str(fields["step"])] if "step" in fields else ""
        context = "".join(text for name, text in _CONTEXT.items() if name in fields)
        text = (step + context + SENTENCES[self.code]).format_map(fields)
        if "live" in fields:
            text += f". Each timed call must read {fields['live']} anew"
        if blame := self.blame:
            text = f"{text.rstrip('.')}. {blame}"
        if "replay" in fields:
            place = ", in the results folder" if fields.get("replay_in") == "results" else ""
            text = f"{text.rstrip('.')}. To replay{place}: {fields['replay']}"
        return text

    @property
    def blame(self) -> str:
        """Give the sentence that says whose fault this is or may be, or nothing."""
        sentences = (text for name, text in _BLAME.items() if name in self.fields)
        return next(sentences, "").format_map(self.fields)

    @property
    def is_known_fault(self) -> bool:
        return "known_fault" in self.fields

    @property
    def finding(self) -> "Reason":
        """Give what was found alone, without the blame or the command that replays it."""
        return self.without("replay", *_BLAME)


def _storable(value: Value) -> Value:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


NOT_REACHED = Reason("not-reached")


class ReasonError(Exception):
    """An exception that ends a cell. Plain text gets the code `plain_code`."""

    plain_code = "error"

    def __init__(self, reason: Reason | str) -> None:
        self.reason = (
            reason if isinstance(reason, Reason) else Reason.of(self.plain_code, message=reason)
        )
        super().__init__(self.reason)
