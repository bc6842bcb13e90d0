"""Failures that the command line reports without a traceback."""


class NarrowbenchError(Exception):
    exit_status = 1


class UsageError(NarrowbenchError):
    """Bad options or input."""

    exit_status = 2


class NoGpuError(NarrowbenchError):
    """There is nothing to measure on."""


class SetupError(NarrowbenchError):
    """An environment could not be locked, built or started."""


class StoppedError(Exception):
    """Ends the work on one GPU, because the whole run is ending."""
