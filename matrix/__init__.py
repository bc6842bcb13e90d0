"""The host side: the matrix, planning, runners and the command line."""

__version__ = "0.1.0"
