"""The names of the runners. The command line reads them, so this imports nothing slow."""

from typing import Literal, get_args

ImageKind = Literal["docker", "podman", "apptainer"]
# These make an environment from its lock.
BuilderKind = Literal[ImageKind, "venv"]
RunnerKind = Literal["auto", BuilderKind, "existing"]

IMAGE_RUNNERS: tuple[ImageKind, ...] = get_args(ImageKind)
