"""Bring a row from an earlier release up to date as it loads. No other code reads a sentence."""

import functools
import re
from dataclasses import replace

from narrowbench.harness.records.caveats import CAVEATS
from narrowbench.harness.records.reasons import NOT_REACHED, SENTENCES, STEPS, Reason
from narrowbench.harness.records.results import Measurement

_DISPATCHED = "dispatched to "
_LIMIT = ", as its source documents"  # Such a note excused a probe, as a caveat does now.
_PLAIN_CODES = {"wrong": "wrong", "unsupported": "unsupported"}
_ENDINGS = re.compile(
    r"(?P<rest>.*?)"
    r"(?:\. This adapter is not yet proven on compute capability (?P<unproven_on>[\d.]+), so the "
    r"fault may be narrowbench's)?"
    r"(?:\. To replay(?:, in the (?P<replay_in>results) folder)?: (?P<replay>.*)"
    r"|(?(unproven_on)\.))",
    re.DOTALL,
)
_OF_NEEDS = (
    *("other-gpu", "other-gpu-in-release", "no-gpu", "not-a-multiple", "other-value"),
    *("old-driver", "not-prebuilt", "engine-refuses", "other-kernel"),
)
# A sentence that is stored may be very long, and only a short one can have a code of its own.
_LONGEST_MATCHED = 4000


def converted(row: Measurement) -> Measurement:
    """Give the row with the fields that its release stored only as text, or did not know of."""
    predates_codes = row.reason is not None and row.cause is None
    if row.reason is not None and not _can_be_written(row.cause):
        row = replace(row, cause=_cause(row.status, row.reason))
    if row.dispatched is None:
        for note in (note for note in row.notes if note.startswith(_DISPATCHED)):
            row = replace(row, dispatched=note.removeprefix(_DISPATCHED))
    if not row.library:
        return row
    if row.status == "wrong" and predates_codes and row.cause and (caveats := _caveats_of(row)):
        # A script has since shown that the fault is the library's.
        return replace(row.ended("wrong", row.cause.without("unproven_on")), caveats=caveats)
    is_unprobed = row.check_seed is None or any(note.endswith(_LIMIT) for note in row.notes)
    if row.status == "ok" and is_unprobed and not row.caveats:
        return replace(row, caveats=_caveats_of(row))
    return row


def _caveats_of(row: Measurement) -> list[str]:
    """Name the known limits that made a row wrong, or that a check with no probes could not see."""
    return [
        caveat.name
        for caveat in CAVEATS
        if caveat.covers(row.op, row.impl, row.library, row.dispatched)
        and not caveat.is_newer(row.library or "")
        and (row.status == "ok" or row.probe in caveat.probes)
    ]


def _can_be_written(cause: Reason | None) -> bool:
    """Tell whether a cause has a sentence. A later release may have codes that this one lacks."""
    try:
        return bool(cause and str(cause))
    except KeyError:
        return False


@functools.lru_cache(maxsize=1 << 12)
def _cause(status: str, text: str) -> Reason:
    plain = Reason.of(_PLAIN_CODES.get(status, "error"), message=text)
    if text == str(NOT_REACHED):
        return NOT_REACHED
    if len(text) > _LONGEST_MATCHED:
        return plain
    if status == "unsupported":
        found = ((code, _pattern(SENTENCES[code]).fullmatch(text)) for code in _OF_NEEDS)
        return next((Reason(code, {**at.groupdict()}) for code, at in found if at), plain)
    if status != "wrong" or not (parts := _ENDINGS.fullmatch(text)):
        return plain
    fields = {name: value for name, value in parts.groupdict().items() if value is not None}
    message = fields.pop("rest")
    for step, opening in STEPS.items():
        if found_step := _pattern(opening).match(message):
            fields |= {"step": step, **found_step.groupdict()}
            message = message[found_step.end() :]
            break
    return Reason.of("wrong", message=message, **fields)


@functools.cache
def _pattern(sentence: str) -> re.Pattern[str]:
    """Turn a sentence into a pattern. Only a library's message is long."""

    def group(field: re.Match[str]) -> str:
        return f"(?P<{field[1]}>{'.*' if field[1] == 'message' else '.{1,120}?'})"

    return re.compile(re.sub(r"\\\{(\w+)\\\}", group, re.escape(sentence)), re.DOTALL)
