"""How many samples to take."""

import math

USUAL_SAMPLES, MOST_SAMPLES = 20, 200
CAP_S = 0.25
_FEWEST_SAMPLES = 5
_TIGHT = 0.005
# One tick of a Hopper's timestamps, and a little for rounding.
_TICK_US = 0.033


def more_samples(samples_us: list[float], sample_s: float) -> int:
    """Double the samples until their median is tight, or a cap is reached. Zero means stop."""
    count = len(samples_us)
    most = max(_FEWEST_SAMPLES, min(MOST_SAMPLES, int(CAP_S / sample_s)))
    if count < USUAL_SAMPLES:
        return max(0, min(USUAL_SAMPLES, most) - count)
    wanted = 0 if is_tight(samples_us) else min(count, most - count)
    return wanted if wanted >= _FEWEST_SAMPLES else 0


def is_tight(samples_us: list[float]) -> bool:
    """Tell whether the median is known closely enough.

    The samples that lie about sqrt(n) places from the middle bound the median at 95%.
    """
    ordered, count = sorted(samples_us), len(samples_us)
    lower = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)))
    half_width = (ordered[-1 - lower] - ordered[lower]) / 2
    return half_width <= max(_TIGHT * ordered[count // 2], _TICK_US)
