"""The failure that the command line reports without a traceback."""


class ReportError(ValueError):
    """The results or the options for their report are bad."""

    exit_status = 2
