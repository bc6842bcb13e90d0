"""Decide which runner each environment gets."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.runners import Builder, HostGpu, Runner
from narrowbench.matrix.runners.apptainer import ApptainerRunner
from narrowbench.matrix.runners.local import ExistingRunner, VenvRunner
from narrowbench.matrix.runners.podman import PodmanRunner
from narrowbench.matrix.runners.recipe import image_tag


def parse_interpreters(
    texts: list[str], kind: str, resolve: Callable[[str], str], envs: list[Environment]
) -> dict[str, Path]:
    """Read `--python [ENV=]PATH`. A bare path serves each environment that has no other."""
    given: dict[str | None, Path] = {}
    for text in texts:
        name, equals, path = text.partition("=")
        is_named = bool(equals) and os.sep not in name
        target = resolve(name) if is_named else None
        if target in given:
            raise UsageError(f"--python is given twice for {target or 'all environments'}")
        given[target] = find_python(path if is_named else text)
    if unnamed := [env.name for env in envs if env.label and env.name not in given]:
        raise UsageError(f"{unnamed[0]} is your own build: add --python {unnamed[0]}=PATH")
    # An own build has no other way to run, and so can stand beside any runner.
    if kind not in ("auto", "existing") and any("+" not in (name or "") for name in given):
        raise UsageError(f"--python belongs to the existing runner, not to --runner {kind}")
    chosen = {env.name: found for env in envs if (found := given.get(env.name, given.get(None)))}
    if kind == "existing" and (missing := [env.name for env in envs if env.name not in chosen]):
        raise UsageError(f"--runner existing needs an interpreter: add --python {missing[0]}=PATH")
    return chosen


def find_python(text: str) -> Path:
    found = shutil.which(str(Path(text).expanduser()) if text.startswith("~") else text)
    if found is None:
        raise UsageError(f"--python {text!r} is not an executable file")
    # Not resolved: a virtual environment's interpreter is a link, known by where it lies.
    return Path(found).absolute()


def choose_runners(
    kind: str,
    locks: dict[str, Lock],
    interpreters: dict[str, Path],
    gpu: HostGpu | None,
    say: Callable[[str], None],
) -> dict[str, Runner]:
    runners: dict[str, Runner] = {name: ExistingRunner(path) for name, path in interpreters.items()}
    rest = {name: lock for name, lock in locks.items() if name not in runners}
    if rest and gpu and kind in ("auto", "docker"):
        try:
            return runners | _in_docker(rest, gpu)
        except SetupError as error:
            if kind == "docker":
                raise SetupError(f"Docker cannot reach the GPU: {error}") from error
            say(f"Using the venv runner, as Docker cannot reach the GPU: {error}")
    elif rest and kind == "auto":
        say("Using the venv runner, as this is a CPU run.")
    return runners | {name: builder(kind, name, lock) for name, lock in rest.items()}


def builder(kind: str, name: str, lock: Lock) -> Builder:
    match kind:
        case "docker":
            # Docker's SDK is slow to import, and the other runners have no use for it.
            from narrowbench.matrix.runners import docker_engine
            from narrowbench.matrix.runners.container import DockerRunner

            return DockerRunner(docker_engine.connect(), name, lock)
        case "podman":
            return PodmanRunner(name, lock)
        case "apptainer":
            return ApptainerRunner(name, lock)
    return VenvRunner(name, lock)


def _in_docker(locks: dict[str, Lock], gpu: HostGpu) -> dict[str, Runner]:
    from narrowbench.matrix.runners import docker_engine, gpu_trial
    from narrowbench.matrix.runners.container import DockerRunner
    from narrowbench.matrix.runners.gpu_requests import GPU_REQUESTS

    client, tags = docker_engine.connect(), [image_tag(name, lock) for name, lock in locks.items()]
    request = GPU_REQUESTS[gpu_trial.working_request(client, gpu, tags)]
    return {name: DockerRunner(client, name, lock, request) for name, lock in locks.items()}
