"""Engines, disks and the profiler."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import run_command
from narrowbench.matrix.commands.doctor.findings import Finding, failed, fine, warning
from narrowbench.matrix.commands.profile import find_ncu
from narrowbench.matrix.runners import docker_engine

CDI_FOLDERS = [Path("/etc/cdi"), Path("/var/run/cdi")]
DRIVER_PARAMETERS = Path("/proc/driver/nvidia/params")
_TOOLKIT = "Install the NVIDIA Container Toolkit, then run"
GPU_ACCESS = {
    "docker": f"{_TOOLKIT} `nvidia-ctk runtime configure --runtime=docker` and restart Docker.",
    "podman": f"{_TOOLKIT} `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`.",
    "apptainer": "Have the driver's libraries listed by `ldconfig -p`, where `--nv` looks.",
}
_GB = 10**9
_ENVIRONMENT_GB, _JIT_CACHES_GB, _RESULTS_GB = 12, 2, 0.1


def docker(obstacle: str | None, *, is_required: bool) -> Finding:
    """Report whether Docker can reach the GPU. `obstacle` is what stopped the trial container."""
    check, report = "GPU access from docker", failed if is_required else warning
    if obstacle is None:
        return fine(check, "CUDA started in a container")
    try:
        docker_engine.connect()
    except SetupError as error:
        fix = "Start Docker, and join the group `docker`. Or use --runner venv."
        return report(check, str(error), fix)
    return report(check, obstacle, GPU_ACCESS["docker"])


def other_engines(chosen: str) -> list[Finding]:
    """Check the GPU access of Podman and Apptainer.

    A fault is a failure only in the engine that the run would use.
    """
    findings = []
    for kind in ("podman", "apptainer"):
        if kind != chosen and not shutil.which(kind):
            continue
        check, report = f"GPU access from {kind}", failed if kind == chosen else warning
        try:
            lack = _lack(kind)
        except SetupError as error:
            fix = f"Install {kind}, and make `{kind} --version` work. Or use --runner venv."
            findings.append(report(check, str(error), fix))
        else:
            fix = GPU_ACCESS[kind]
            findings.append(report(check, lack, fix) if lack else fine(check, "it is set up"))
    return findings


def _lack(kind: str) -> str | None:
    run_command(kind, [kind, "info" if kind == "podman" else "version"])
    if kind == "podman":
        files = (file for folder in CDI_FOLDERS for file in folder.glob("*.*") if file.is_file())
        is_known = any(os.access(f, os.R_OK) and b"nvidia.com/gpu" in f.read_bytes() for f in files)
        return None if is_known else "no CDI specification names an NVIDIA GPU"
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    libraries = subprocess.run([ldconfig, "-p"], capture_output=True, check=False).stdout
    return None if b"libcuda.so" in libraries else "the loader does not know libcuda.so"


def disks(kind: str, unbuilt: int) -> list[Finding]:
    images, cache_gb = _image_store(kind), _JIT_CACHES_GB
    cache_fix = "Free some space, name fewer environments, or set NARROWBENCH_CACHE."
    findings = []
    if images:
        fix = f"Free some space, as with `{kind} image prune`, or name fewer environments."
        findings.append(_disk_space("Disk for images", images, unbuilt * _ENVIRONMENT_GB, fix))
    else:
        cache_gb += unbuilt * _ENVIRONMENT_GB
    return [
        *findings,
        _disk_space("Disk for the cache", paths.cache_root(), cache_gb, cache_fix, writes=True),
        _disk_space(
            "Disk for results", Path.cwd(), _RESULTS_GB, "Choose another --out.", writes=True
        ),
    ]


def _image_store(kind: str) -> Path | None:
    field = {"docker": "{{.DockerRootDir}}", "podman": "{{.Store.GraphRoot}}"}.get(kind)
    try:
        answer = run_command(kind, [kind, "info", f"--format={field}"]) if field else ""
    except SetupError:
        return None
    return next((Path(line) for line in answer.splitlines() if line.startswith("/")), None)


def _disk_space(
    check: str, path: Path, needed_gb: float, fix: str, *, writes: bool = False
) -> Finding:
    folder = next(p for p in (path, *path.parents) if os.path.exists(p))  # noqa: PTH110
    if writes and not (folder.is_dir() and os.access(folder, os.W_OK)):
        return failed(check, f"{folder} is not a folder that you can write to", fix)
    free_gb = shutil.disk_usage(folder).free / _GB
    detail = f"{free_gb:.1f} GB free in {folder}; up to {needed_gb:g} GB needed"
    return fine(check, detail) if free_gb >= needed_gb else failed(check, detail, fix)


def profiler() -> Finding:
    """Check that Nsight Compute is installed, and may read the GPU's counters.

    Only `narrowbench profile` needs this. The trace timer reads no counters.
    """
    text = DRIVER_PARAMETERS.read_text() if DRIVER_PARAMETERS.is_file() else ""
    if os.geteuid() and re.search(r"^RmProfilingAdminOnly: *1", text, re.MULTILINE):
        fix = (
            "For `narrowbench profile --tool ncu`, have the nvidia module loaded with "
            "NVreg_RestrictProfilingToAdminUsers=0. Timing works without."
        )
        return warning("Profiler", "only root may read the GPU's counters", fix)
    try:
        find_ncu()
    except SetupError:
        fix = "Install Nsight Compute if you want `narrowbench profile --tool ncu`."
        return warning("Profiler", "ncu is not on the PATH", fix)
    return fine("Profiler", "ncu is installed, and the driver does not restrict it")
