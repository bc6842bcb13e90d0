"""The image recipe, as each engine takes it."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.package_index import package_index
from narrowbench.matrix.base.processes import Echo, run_command
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.locks import Lock

RECIPE = paths.RECIPES / "Dockerfile"
# Mounted while a step runs, and in no layer.
SECRETS = "/run/secrets"
_USE_SECRETS = f"export PIP_CONFIG_FILE={SECRETS}/pip.conf;"


def chosen_base() -> str | None:
    return os.environ.get("NARROWBENCH_BASE_IMAGE") or None


def base_image() -> str:
    default = re.findall(r"^ARG BASE_IMAGE=(.*)", RECIPE.read_text(encoding="utf-8"), re.MULTILINE)
    return chosen_base() or str(default[0])


def image_key(lock: Lock) -> str:
    """Hash all that goes into an image, so that any change builds a new one."""
    contents = f"{lock.digest}\0{RECIPE.read_text(encoding='utf-8')}\0{chosen_base()}"
    return hashlib.sha256(contents.encode()).hexdigest()[:12]


def image_tag(name: str, lock: Lock) -> str:
    return f"narrowbench/{name}:{image_key(lock)}"


@dataclass(frozen=True)
class Build:
    context: Path
    secrets: list[Path]  # In one folder, outside the context.


@contextmanager
def prepared(lock: Lock) -> Iterator[Build]:
    index = package_index()
    with workspace() as context:
        lock.write_files(context)
        (secrets := context.with_name("secrets")).mkdir()
        settings = [f"index-url = {index.url}"] if index.url else []
        if index.certificate:
            (secrets / "cert.pem").write_bytes(index.certificate.read_bytes())
            settings.append(f"cert = {SECRETS}/cert.pem")
        if settings:
            (secrets / "pip.conf").write_text("\n".join(["[global]", *settings, ""]), "utf-8")
        yield Build(context, sorted(secrets.iterdir()))


def build_image(engine: str, tag: str, lock: Lock, echo: Echo) -> None:
    """Build an image with the docker or the podman command. The Docker SDK cannot use BuildKit."""
    recipe, variables = RECIPE.read_text(encoding="utf-8"), dict(os.environ)
    command: list[str | Path] = [engine, "build", "--force-rm", "--tag", tag]
    if base := chosen_base():
        command += ["--build-arg", f"BASE_IMAGE={base}"]
    with prepared(lock) as build:
        # Only BuildKit can mount a secret, so a build without one does not ask for it.
        if build.secrets:
            mounts = " ".join(f"--mount=type=secret,id={file.name}" for file in build.secrets)
            recipe = re.sub(r"^RUN ", f"RUN {mounts} {_USE_SECRETS} ", recipe, flags=re.MULTILINE)
            command += [f"--secret=id={f.name},src=../secrets/{f.name}" for f in build.secrets]
            # Such an index is often on a VPN, or a name that only this machine resolves.
            command.append("--network=host")
            variables["DOCKER_BUILDKIT"] = "1"
        (build.context / "Dockerfile").write_text(recipe, encoding="utf-8")
        echo(f"building {tag}; this downloads several GB, once")
        run_command(f"building {tag}", [*command, "."], echo, variables, build.context)


def definition(build: Build, bootstrap: str, base: str) -> str:
    """Write the recipe as an Apptainer definition.

    It is kept in the image, so its paths are relative.
    """
    text = re.sub(r"\s*\\\n\s*", " ", RECIPE.read_text(encoding="utf-8"))
    files, exports, steps = [], [], ["set -e", *([_USE_SECRETS] if build.secrets else [])]
    for instruction, argument in re.findall(r"^([A-Z]+) (.*)", text, flags=re.MULTILINE):
        if instruction == "COPY":
            pattern, target = argument.split()
            files += [
                f"{file.name} {target}{file.name if target.endswith('/') else ''}"
                for file in sorted(build.context.glob(pattern))
            ]
        elif instruction == "ENV":
            exports.append(f"export {argument}")
            steps.append(exports[-1])
        elif instruction == "RUN":
            # `set -e` overlooks a failure inside an && list.
            steps.append(f"({argument}) || exit")
        elif instruction not in ("ARG", "FROM"):
            raise NotImplementedError(f"the recipe's {instruction} has no translation")
    sections = {
        "setup": [f'mkdir -p "$APPTAINER_ROOTFS{SECRETS}"'],
        "files": files,
        "environment": exports,
        "post": steps,
    }
    parts = [f"%{name}\n" + "".join(f"    {x}\n" for x in body) for name, body in sections.items()]
    return "\n".join([f"Bootstrap: {bootstrap}\nFrom: {base}\n", *parts])
