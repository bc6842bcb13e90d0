"""`narrowbench doctor`: find what would stop or spoil a run, and say how to fix it."""

import shutil

from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.errors import NoGpuError, SetupError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.locks import read_lock
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.commands.doctor import gpu_checks, host_checks, toolchain_checks
from narrowbench.matrix.commands.doctor.findings import Finding, failed, fine
from narrowbench.matrix.execution.gpus import find_gpus, is_claimed
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.tasks import run_task
from narrowbench.matrix.runners import HostGpu, Runner
from narrowbench.matrix.runners.choice import choose_runners, parse_interpreters
from narrowbench.matrix.runners.kinds import IMAGE_RUNNERS
from narrowbench.matrix.runners.local import VenvRunner
from narrowbench.reports.tables.table import Table


def examine(matrix: Matrix, envs: list[Environment], execution: ExecutionOptions) -> int:
    """Run the checks, and give the exit status. No environment is downloaded or built."""
    interpreters = parse_interpreters(execution.pythons, execution.runner, matrix.full_name, envs)
    locks = {env.name: read_lock(env) for env in envs}
    locked = {name: lock for name, lock in locks.items() if name not in interpreters}
    try:
        gpus = find_gpus("cuda", execution.gpu)
        findings = gpu_checks.examine(gpus, locked)
    except NoGpuError as error:
        gpus, findings = [], [gpu_checks.no_gpu(error)]
    gpu = gpus[0] if gpus else None

    obstacles: list[str] = []
    try:
        runners = choose_runners(execution.runner, locks, interpreters, gpu, obstacles.append)
        built = {name: runner for name, runner in runners.items() if runner.is_built()}
    except SetupError as error:
        runners, built = {}, {}
        obstacles.append(str(error))
    kind = execution.runner if locked else "existing"
    if kind == "auto":
        kind = "venv" if obstacles else "docker"
    findings.append(fine("Runner", kind))
    could_be_docker = kind == "docker" or (execution.runner == "auto" and shutil.which("docker"))
    if locked and could_be_docker and (gpu or (kind == "docker" and obstacles)):
        findings.append(host_checks.docker(next(iter(obstacles), None), is_required=kind != "venv"))
    findings += host_checks.other_engines(kind)
    findings += host_checks.disks(kind, len(locked.keys() - built.keys()))
    if interpreters or kind not in IMAGE_RUNNERS:
        findings.append(toolchain_checks.compiler())
    for name, runner in runners.items():
        if isinstance(runner, VenvRunner):
            findings.append(toolchain_checks.python(name, runner))
        if name in built:
            findings += toolchain_checks.nvcc(name, runner)
        elif isinstance(runner, VenvRunner):
            findings += toolchain_checks.nvcc_to_come(name, locks[name])
    findings.append(host_checks.profiler())
    if gpu and not is_claimed(gpu):
        findings += [_cuda_starts(name, runner, gpu) for name, runner in built.items()]

    rows = [[item.check, item.status, item.detail, item.fix] for item in findings]
    terminal.show_tables([Table("This machine", ["Check", "Status", "Found", "Fix"], rows)])
    return int(any(item.status == "failed" for item in findings))


def _cuda_starts(name: str, runner: Runner, gpu: HostGpu) -> Finding:
    check = f"GPU in {name}"
    try:
        with workspace() as stage:
            source.stage_harness(stage)
            (seen,) = run_task(runner, stage, "harness.measuring.bench:probe", {}, gpu=gpu).records
    except SetupError as error:
        fix = host_checks.GPU_ACCESS.get(runner.kind, "Install a CUDA torch that fits the driver.")
        return failed(check, str(error), fix)
    return fine(check, f"the {runner.kind} runner ran a kernel on the {seen}")
