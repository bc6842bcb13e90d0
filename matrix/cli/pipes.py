"""A reader such as `head` may leave early. The command still finishes, with its own exit status."""

import io
import os
import stat
import sys
from typing import Any, TextIO

from typer.core import TyperGroup


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except (BrokenPipeError, ConnectionResetError):
            return len(data)


def _outliving_its_reader(stream: TextIO) -> TextIO:
    mode = os.fstat(stream.fileno()).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return stream
    stream.flush()
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


class PipeSafeGroup(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # A stream that a calling program has put in place is its own business.
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
                setattr(sys, name, _outliving_its_reader(stream))
        return super().main(*arguments, **options)
