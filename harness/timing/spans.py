"""Turn a device trace into the busy time of each call."""

from dataclasses import replace

from narrowbench.harness.records.results import Activity

# The kernel behind `torch.cuda._sleep`, which is launched before and after each call.
MARKER = "spin_kernel"


class IncompleteTraceError(Exception):
    """The profiler lost events, so a time taken from this trace would be too low."""


def between_markers(trace: list[Activity], calls: int) -> list[list[Activity]]:
    ordered = sorted(trace, key=lambda activity: activity.start_us)
    markers = [index for index, activity in enumerate(ordered) if MARKER in activity.name]
    if len(markers) != 2 * calls:
        raise IncompleteTraceError(f"the profiler recorded {len(markers)} of {2 * calls} markers")
    pairs = zip(markers[::2], markers[1::2], strict=True)
    return [ordered[first + 1 : last] for first, last in pairs]


def split_calls(trace: list[Activity], calls: int) -> list[list[Activity]]:
    """Split a trace into calls that are all alike, or raise if it has lost events."""
    groups = between_markers(trace, calls)
    if idle := sum(busy_us(group) <= 0 for group in groups):
        raise IncompleteTraceError(f"the profiler recorded no GPU work in {idle} of {calls} calls")
    counts = {len(group) for group in groups}
    if len(counts) > 1:
        raise IncompleteTraceError(f"equal calls show {min(counts)} to {max(counts)} kernels")
    return groups


def busy_us(call: list[Activity]) -> float:
    """Give the length of the union of the activities: gaps are left out, overlaps count once."""
    total, covered_to = 0.0, float("-inf")
    for activity in sorted(call, key=lambda activity: activity.start_us):
        total += max(0.0, activity.end_us - max(activity.start_us, covered_to))
        covered_to = max(covered_to, activity.end_us)
    return round(total, 3)


def from_first_start(call: list[Activity]) -> list[Activity]:
    origin = min(activity.start_us for activity in call)
    return [
        replace(
            activity,
            start_us=round(activity.start_us - origin, 3),
            end_us=round(activity.end_us - origin, 3),
        )
        for activity in call
    ]
