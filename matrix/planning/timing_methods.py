"""`--timer`, `--cache` and `--power`."""

from dataclasses import asdict

from narrowbench.harness.records.cells import Device
from narrowbench.harness.records.results import METHODS, WARM_TIMERS, Method
from narrowbench.matrix.base.errors import UsageError


def choose_method(
    device: Device, timer: str | None, cache: str | None, power: str | None
) -> Method:
    """Give the method that the options ask for.

    What a timer cannot do is refused, and never replaced by something else.
    """
    default = METHODS[device]
    method = Method(
        timer=timer or default.timer,
        cache=cache or ("warm" if timer in WARM_TIMERS else default.cache),
        power=power or default.power,
    )
    for name, value in asdict(method).items():
        if device == "cpu" and value != getattr(default, name):
            raise UsageError(f"--{name} {value} needs a GPU, and contradicts --device cpu")
    if method.timer in WARM_TIMERS and method.cache != "warm":
        raise UsageError(f"--timer {timer} repeats calls back to back, so its cache is always warm")
    return method
