"""`--slurm`: measure a run as a job array. Each job resumes its own share of one folder."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from narrowbench.matrix.base import paths, source, terminal
from narrowbench.matrix.base.errors import NarrowbenchError, SetupError, UsageError
from narrowbench.matrix.base.workspace import holding, is_abandoned
from narrowbench.matrix.execution import resuming, store
from narrowbench.matrix.execution.execute import HOW_TO_RESUME, RunOutcome, execute
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.execution.slurm_gpus import with_a_gpu
from narrowbench.matrix.planning.gpu_split import split
from narrowbench.matrix.planning.rounds import Times
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.runners.choice import builder, parse_interpreters
from narrowbench.reports.results.files import run_file

# A job asks to be requeued this long before its limit.
_WARNING_S = 60
_MOST_TIMEOUTS = 20
# Compiling ahead takes a helper for each CPU, and 4 GiB for each helper.
_FOR_A_GPU = {"cpus-per-task": "8", "mem": "48G"}
_RESERVED = ("array", "nodes", "ntasks", "ntasks-per-node", "output", "error", "signal", "time")
# These live in the cache, which the nodes share. Docker's and Podman's images stay on one node.
_BUILT_AHEAD = ("venv", "apptainer")
_LONGEST_POLL_S = 30


@dataclass(frozen=True, kw_only=True)
class Cluster:
    jobs: int = 1
    partition: str | None = None
    account: str | None = None
    gpu_type: str | None = None
    time_limit: str = "60"
    options: list[str] = field(default_factory=list)

    @property
    def minutes(self) -> int:
        """Give the time limit in minutes, from any of sbatch's forms."""
        parts = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", self.time_limit.strip())
        if parts is None:
            raise UsageError(f"--slurm-time {self.time_limit!r} is not MINUTES or [DAYS-]HH:MM:SS")
        days, *clock = (int(part or 0) for part in parts.groups())
        hours, minutes, seconds = clock if parts[1] or parts[4] else [0, *clock[:2]]
        total = (days * 24 + hours) * 60 + minutes + -(-seconds // 60)
        if total * 60 < 3 * _WARNING_S:
            raise UsageError(f"--slurm-time must be at least {3 * _WARNING_S // 60} minutes")
        return total

    def sbatch_options(self, device: str) -> dict[str, str | bool]:
        chosen: dict[str, str | bool] = {}
        for text in self.options:
            name, equals, value = text.removeprefix("--").partition("=")
            name = name.replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z-]*", name) or name in _RESERVED:
                raise UsageError(f"--slurm-option {text!r} is not an sbatch option that can be set")
            chosen[name] = value if equals else True
        named = {"partition": self.partition, "account": self.account}
        options: dict[str, str | bool] = {name: value for name, value in named.items() if value}
        if device == "cuda":
            chosen = with_a_gpu(chosen, self.gpu_type)
            options |= _FOR_A_GPU
            # sbatch refuses two ways of asking for one thing.
            for ours, theirs in (("mem", "mem-per"), ("cpus-per-task", "cpus-")):
                if any(name.startswith(theirs) for name in chosen):
                    del options[ours]
            if re.search(r"\bcpu[:=]", str(chosen.get("tres-per-task"))):
                options.pop("cpus-per-task", None)
        elif self.gpu_type:
            raise UsageError("--slurm-gpu-type contradicts --device cpu")
        options |= {"requeue": True} | chosen
        # Each becomes a line of a script.
        if bad := [name for name, value in options.items() if not str(value).isprintable()]:
            raise UsageError(f"the Slurm option {bad[0]} holds a control character")
        return options


@dataclass(frozen=True)
class _Job:
    spec: RunSpec
    execution: ExecutionOptions
    count: int
    state: Path

    def __call__(self, index: int) -> None:
        # submitit ignores SIGTERM, and would go on until it is killed.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # The checkout was put on the path for this process, and is not for the workers.
        path = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        if own := os.pathsep.join(entry for entry in path if entry != str(paths.ROOT)):
            os.environ["PYTHONPATH"] = own
        try:
            execute(self.spec, self.execution, (index, self.count))
        except NarrowbenchError as error:
            (self.state / f"{index + 1}.failure").write_text(str(error), encoding="utf-8")
            raise SystemExit(str(error)) from error

    def checkpoint(self, index: int) -> Any:
        """Have submitit queue this job again. The results folder is the checkpoint."""
        return submitit.helpers.DelayedSubmission(self, index)


def execute_on_cluster(spec: RunSpec, execution: ExecutionOptions, cluster: Cluster) -> RunOutcome:
    options, minutes = cluster.sbatch_options(spec.device), cluster.minutes
    if execution.gpu is not None:
        raise UsageError("--gpu contradicts --slurm, where each job is given its GPU")
    if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
        raise SetupError(f"{missing[0]} is not on the PATH; use --slurm on a cluster's login node")
    interpreters = parse_interpreters(execution.pythons, execution.runner, spec.resolve, spec.envs)
    folder = store.choose_folder(execution.out, resume=execution.resume)
    # A job's logs name hosts and paths, so they stay out of the results.
    key = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]
    state = paths.cache_root() / "slurm" / key
    state.mkdir(parents=True, exist_ok=True)
    if not is_abandoned(state / "owner"):
        raise UsageError(f"another command is still waiting for the jobs of {folder}")
    with holding(state / "owner"):
        if _queued(state):
            if not execution.resume:
                raise UsageError(f"Slurm still has jobs for {folder}; add --resume to wait")
            terminal.say("Waiting for the jobs that an earlier command submitted.")
            if not _wait(state):
                return _outcome(folder, state, interrupted=True)
        if indices := _unfinished_shares(spec, folder, cluster.jobs):
            kind = "venv" if execution.runner == "auto" and not interpreters else execution.runner
            if kind in ("auto", *_BUILT_AHEAD):
                for name in spec.locks.keys() - interpreters.keys():
                    builder(kind, name, spec.locks[name]).build(terminal.say)
            folder.mkdir(parents=True, exist_ok=True)
            in_job = replace(execution, out=folder.absolute(), resume=True, runner=kind)
            _submit(_Job(spec, in_job, cluster.jobs, state), indices, options, minutes)
            return _outcome(folder, state, interrupted=not _wait(state))
    return RunOutcome(folder, interrupted=False)


def _unfinished_shares(spec: RunSpec, folder: Path, count: int) -> list[int]:
    times: Times = {}
    if run_file(folder).exists():
        wanted = spec.describe(None, source.identify_harness())
        store.extend(folder, wanted)
        with store.writing_to(folder):
            _, times = resuming.reopen(folder, wanted, "*.jsonl")
    shares = enumerate(split(spec.plan, count))
    return [index for index, share in shares if spec.round_policy.lacking(share, times, folder)]


def _submit(job: _Job, indices: list[int], options: dict[str, str | bool], minutes: int) -> None:
    for old in job.state.glob("*.failure"):
        old.unlink()
    executor = submitit.SlurmExecutor(job.state, max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(
        job_name=_job_name(job.state),
        time=minutes,
        signal_delay_s=_WARNING_S,
        stderr_to_stdout=True,
        wckey=None,  # A cluster that enforces keys does not know submitit's.
        additional_parameters=options,
        # Under nox, narrowbench is a checkout, and not installed.
        setup=[f"export PYTHONPATH={shlex.quote(str(paths.ROOT))}${{PYTHONPATH:+:$PYTHONPATH}}"]
        if paths.IS_CHECKOUT
        else None,
    )
    try:
        jobs = executor.map_array(job, indices)
    except (FailedJobError, FailedSubmissionError) as error:
        raise SetupError(f"Slurm refused the jobs: {str(error).strip()}") from error
    terminal.say(f"Submitted {', '.join(item.job_id for item in jobs)}. Logs: {job.state}")


def _job_name(state: Path) -> str:
    """Name a run's jobs.

    Jobs are found by name, since the command may be killed before it learns their IDs.
    """
    return f"narrowbench-{state.name}"


def _queued(state: Path) -> list[str]:
    """Give the states of the unfinished jobs, from squeue.

    submitit asks sacct, which not every cluster has.
    """
    command = ["squeue", "--me", "--noheader", "--array", "--format=%T", "-n", _job_name(state)]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise SetupError(f"squeue failed: {answer.stderr.strip()}")
    return sorted(answer.stdout.lower().split())


def _wait(state: Path) -> bool:
    """Wait for the jobs to end, and give False if Ctrl-C cancelled them.

    If the terminal is lost instead, they go on.
    """
    try:
        _until_none_is_queued(state)
    except KeyboardInterrupt:
        subprocess.run(["scancel", "--me", "--name", _job_name(state)], check=False)
        _until_none_is_queued(state)
        return False
    return True


def _until_none_is_queued(state: Path) -> None:
    shown, pause_s = "", 0.5
    while True:
        try:
            if not (states := _queued(state)):
                return
            line = ", ".join(f"{states.count(name)} {name}" for name in dict.fromkeys(states))
        except SetupError as error:
            line = f"{error}; trying again"  # A controller's restart does not end its jobs.
        if line != shown:
            terminal.say(f"Slurm: {line}")
        shown, pause_s = line, min(1.1 * pause_s, _LONGEST_POLL_S)
        time.sleep(pause_s)


def _outcome(folder: Path, state: Path, *, interrupted: bool) -> RunOutcome:
    for file in sorted(state.glob("*.failure")):
        terminal.say(f"Job {file.stem} failed: {file.read_text(encoding='utf-8')}")
    if not run_file(folder).exists():
        if interrupted:
            raise KeyboardInterrupt
        raise SetupError(f"no job began to measure; their logs are in {state}")
    if interrupted:
        terminal.say(f"The jobs are cancelled. {HOW_TO_RESUME.format(folder)}")
    return RunOutcome(folder, interrupted)
