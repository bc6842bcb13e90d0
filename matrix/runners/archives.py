"""An image as a file, for Docker and Podman."""

import re
from pathlib import Path

from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import Echo, run_command

_ARCHIVE = "image.tar"


def save_archive(engine: str, tag: str, folder: Path, echo: Echo) -> None:
    # Podman reads a colon in a path as the start of a tag.
    run_command(f"saving {tag}", [engine, "save", "--output", _ARCHIVE, tag], echo, folder=folder)


def load_archive(engine: str, tag: str, folder: Path, echo: Echo) -> None:
    purpose = f"loading {folder / _ARCHIVE}"
    output = run_command(purpose, [engine, "load", "--input", _ARCHIVE], echo, folder=folder)
    loaded = re.search(r"^Loaded image\S*: (\S+)", output, flags=re.MULTILINE)
    if loaded is None:
        raise SetupError(f"{purpose} gave no image:\n{output}")
    # The tag depends on the base image, which an offline host has no reason to name.
    run_command(purpose, [engine, "tag", loaded[1], tag], echo)
