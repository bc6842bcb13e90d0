"""Lock a release, starting from the nearest pin of its vendor."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.base.privacy import scrub
from narrowbench.matrix.catalog.environments import index_releases
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock, write_lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix

# A lock has pins for other systems too, where no kernel runs.
LINUX = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
_RUNTIME = "nvidia-cuda-runtime"
# The wheels of earlier ones have ptxas, but no nvcc.
_FIRST_CUDA_WITH_NVCC = 13


def package_of(pin: Environment) -> str | None:
    """Give the vendor's name on the index: that of the first requirement at the pin's version."""
    try:
        own = [item for item in map(Requirement, pin.requires) if _is_at(item, pin.version)]
    except InvalidRequirement:
        return None
    return canonicalize_name(own[0].name) if own else None


def lock_release(matrix: Matrix, env: Environment, *, upgrade: bool) -> Lock:
    """Resolve a release into a lock, starting from its nearest pin's.

    Unless `upgrade`, whatever the release allows stays as in the pin's lock, torch included. So a
    comparison of the two shows the vendor's change, and little else.
    """
    model = env.modelled_on or env
    _require_published(env, package_of(model) or env.vendor)
    require_recent(matrix, env)
    toolchain = list(model.toolchain)
    terminal.say(f"{env.name} is not built in. Locking it, starting from {model.name}.")
    with tempfile.TemporaryDirectory() as scratch:
        wanted = [text for text in model.requires if text not in toolchain]
        draft = replace(env, folder=Path(scratch), requires=_loosened(wanted, model, env))
        # Even an upgrade takes its torch from here, since the newest may not load the vendor.
        read_lock(model).write_files(draft.folder)
        lock = _resolve(draft, upgrade=False)
        pins = lock.pins(LINUX)
        held = [f"torch=={pins['torch']}"] if "torch" in pins else []
        if toolchain or upgrade:
            requires = [*draft.requires, *held, *_matching(toolchain, pins, env)]
            lock = _resolve(replace(draft, requires=requires), upgrade=upgrade)
    pins = lock.pins(LINUX)
    shown = dict.fromkeys([*env.libraries, "torch", "nvidia-cuda-nvcc"])
    versions = ", ".join(f"{name} {pins[name]}" for name in shown if name in pins)
    terminal.say(f"Locked {env.name}: {versions}.")
    return lock


def _is_at(requirement: Requirement, version: str) -> bool:
    return str(requirement.specifier) == f"=={version}"


def require_recent(matrix: Matrix, env: Environment) -> None:
    version, oldest = Version(env.version), matrix.vendors[env.vendor].oldest
    if oldest and version < Version(oldest):
        raise UsageError(
            f"the adapters do not fit {env.name}: the oldest that they can call is "
            f"{env.vendor}-{oldest}. Nothing was installed. To try it all the same, pin it in a "
            "--matrix file."
        )


def _require_published(env: Environment, package: str) -> None:
    version = Version(env.version)
    try:
        found = index_releases.spelling(package, version)
    except SetupError as error:
        raise SetupError(
            f"{env.name} is not built in, so it needs the index once. Offline, import an export "
            f"of it, or run your own install as {env.vendor}+LABEL with --python. Here, {error}"
        ) from error
    if found is None:
        near = " or ".join(
            f"{env.vendor}-{v.public}" for v in index_releases.nearest(package, version)
        )
        raise UsageError(f"the index has no wheel of {package} {env.version}; try {near}")
    if found.public != env.version:
        raise UsageError(f"{env.name} is spelt {env.vendor}-{found.public}")


def _loosened(requires: list[str], model: Environment, env: Environment) -> list[str]:
    """Adapt a pin's requirements to another release.

    What has the vendor's version follows it. Other versions are left to the release.
    """
    found = []
    for item in map(Requirement, requires):
        name = item.name + (f"[{','.join(sorted(item.extras))}]" if item.extras else "")
        if not _is_at(item, model.version):
            found.append(name)
        elif canonicalize_name(item.name) == package_of(model) or index_releases.spelling(
            item.name, Version(env.version)
        ):
            found.append(f"{name}=={env.version}")
        else:
            terminal.say(f"The index has no {item.name} {env.version}, so it is left out.")
    return found


def _matching(toolchain: list[str], pins: dict[str, str], env: Environment) -> list[str]:
    """Give the same toolchain packages, for the CUDA of this release's torch."""
    if not toolchain:
        return []
    # A CUDA 12 runtime has its own name, and is torch's if it is there.
    runtime = pins.get(f"{_RUNTIME}-cu12") or pins.get(_RUNTIME)
    cuda = Version(runtime) if runtime else None
    if cuda is None or cuda.major < _FIRST_CUDA_WITH_NVCC:
        built_for = f"CUDA {cuda.major}.{cuda.minor}" if cuda else "no CUDA from the index"
        raise UsageError(
            f"{env.name} cannot be built: it compiles kernels as it runs, and its torch "
            f"{pins.get('torch')} has {built_for}, for which no wheel has nvcc. Nothing was "
            f"installed. Take a release on CUDA {_FIRST_CUDA_WITH_NVCC}, or install it yourself "
            f"and run {env.vendor}+LABEL with --python."
        )
    return [re.sub(r"==\d+\.\d+\.\*", f"=={cuda.major}.{cuda.minor}.*", text) for text in toolchain]


def _resolve(draft: Environment, *, upgrade: bool) -> Lock:
    try:
        return write_lock(draft, upgrade=upgrade)
    except SetupError as error:
        raise SetupError(
            f"{draft.name} is on the index, but cannot be locked, so nothing was installed. In a "
            f"--matrix file you can choose its requirements yourself.\n{scrub(str(error))}"
        ) from error
