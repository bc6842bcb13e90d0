"""Whether an environment's wheels and compilers fit this machine."""

import re
import tempfile
from pathlib import Path

from narrowbench.matrix.base import source
from narrowbench.matrix.base.errors import SetupError
from narrowbench.matrix.base.processes import run_command
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.commands.doctor.findings import Finding, failed, fine, warning
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.runners import Runner, pythons
from narrowbench.matrix.runners.local import VenvRunner

_USE_AN_IMAGE = "Use --runner docker, podman or apptainer, whose image has its own glibc and g++."
# Until this release, CUDA declares rsqrt in a way that clashes with glibc 2.42's own.
_FIRST_NVCC_FOR_NEW_GLIBC = (13, 2)


def compiler() -> Finding:
    """Check that g++ compiles C++17, which nvcc needs."""
    if complaint := _gxx_complaint("#include <optional>"):
        return failed("Compiler", complaint, "Install g++, or use a container runner.")
    return fine("Compiler", f"g++ {run_command('g++', ['g++', '-dumpfullversion'])}")


def python(name: str, runner: VenvRunner) -> Finding:
    check, search = f"Python for {name}", runner.python_search()
    try:
        found = runner.python if runner.is_built() else search.installed()
        if found is None:
            detail = f"the wheels fit Python {search.wanted()}; none that is tested was found"
            fix = "A run fetches one. If it cannot reach GitHub, put one on the PATH."
            return warning(check, detail, fix)
    except pythons.MisfitError as error:
        return failed(check, str(error), _USE_AN_IMAGE)
    except SetupError as error:
        return warning(check, str(error), "Check the network, or use `narrowbench import`.")
    if not pythons.has_headers(found):
        fix = "Install python3-dev, for this Python's headers, or use a container runner."
        return failed(check, "Python.h is missing", fix)
    return fine(check, f"the wheels fit {run_command('python', [found, '-V'])}")


def nvcc(name: str, runner: Runner) -> list[Finding]:
    """Check that nvcc compiles a file, in an environment that is built."""
    check = f"nvcc in {name}"
    try:
        with workspace() as stage:
            source.stage_harness(stage)
            answer = run_task(runner, stage, "harness.worker.nvcc_trial:compile_a_file", {})
    except SetupError as error:
        return [failed(check, str(error), "Repair the environment, or build it again.")]
    return [
        failed(check, f"nvcc {version} cannot compile: {error}", _USE_AN_IMAGE)
        if error
        else fine(check, f"nvcc {version} compiled a file")
        for version, error in answer.records
    ]


def nvcc_to_come(name: str, lock: Lock) -> list[Finding]:
    """Check the nvcc of an environment that is not built yet.

    That nvcc is not here, so g++ is asked about the one clash that is known.
    """
    found = re.search(r"^nvidia-cuda-nvcc==(\d+)\.(\d+)", lock.text, re.MULTILINE)
    if found is None or (int(found[1]), int(found[2])) >= _FIRST_NVCC_FOR_NEW_GLIBC:
        return []
    if _gxx_complaint("#include <math.h>\ndouble (*declared)(double) = rsqrt;"):
        return []
    detail = f"glibc is too new for nvcc {found[1]}.{found[2]}: both declare rsqrt"
    return [failed(f"nvcc in {name}", detail, _USE_AN_IMAGE)]


def _gxx_complaint(text: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        (program := Path(folder, "probe.cpp")).write_text(f"{text}\n", encoding="utf-8")
        try:
            run_command("g++", ["g++", "-std=c++17", "-fsyntax-only", program])
        except SetupError as error:
            return str(error)
    return None
