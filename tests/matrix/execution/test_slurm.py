"""A real one-node Slurm, on loopback."""

import os
import signal
import socket
import subprocess

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.execution.slurm import Cluster
from tests.support import (
    ON_CPU,
    ON_STUB,
    contenders,
    narrowbench,
    processes_with,
    records,
    rounds_by_m,
    start_narrowbench,
    stored_lines,
    wait_until,
)
from tests.support.engines import jittery_run, require_engine, slow_run

PLAN = ["run", "torch", *slow_run(1, 2, 3, 4)]
RUN = [*PLAN, *ON_STUB]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=200000 Gres=gpu:h100:1
PartitionName=short Nodes=localhost Default=YES
PartitionName=long Nodes=localhost
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_engine("slurm")
    folder = tmp_path_factory.mktemp("slurm")
    settings = CONFIGURATION.format(folder=folder, ports=[free_port(), free_port()])
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text("Name=gpu Type=h100 File=/dev/null\n")
    (folder / "key").write_bytes(os.urandom(64))
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
    munge += [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        daemons = [subprocess.Popen(munge, stderr=log)]
        wait_until((folder / "munge.socket").exists)
        # The daemons listen on the address of the host's name, so they get "localhost" for one.
        for daemon in ("slurmctld", "slurmd"):
            command = ["unshare", "--uts", "sh", "-c", f"hostname localhost && exec {daemon} -D"]
            daemons.append(subprocess.Popen(command, stdout=log, stderr=log))
        try:
            wait_until(lambda: slurm("sinfo", "-h", "-o%T") == "idle", 60)
            yield
        finally:
            slurm("scancel", "--me")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def held(cluster, tmp_path, monkeypatch):
    """A submitted run that waits in its third shape."""
    hold, out = tmp_path / "hold", tmp_path / "out"
    hold.touch()
    monkeypatch.setenv("TEST_KERNEL_HOLD", str(hold))
    host = start_narrowbench(*RUN, "--slurm", "--out", out)
    wait_until(lambda: len(stored_lines(out)) == 4)  # The ceilings, and one kernel's two shapes.
    yield host, hold, out
    host.kill()


def assert_complete(out, kept=()):
    assert [row["status"] for row in contenders(out)] == ["ok"] * 8
    assert set(kept) <= set(stored_lines(out))
    assert slurm("squeue", "-h") == ""


def test_jobs_run_extra_rounds_and_only_a_share_that_lacks_one_is_resumed(cluster, tmp_path):
    command = ["run", "torch", *jittery_run(1, 3), *ON_STUB, "--max-rounds=5", "--slurm-jobs=2"]
    whole = {1: [1, 2, 3], 3: [1, 2, 3, 4, 5]}
    assert narrowbench(*command, "--out", tmp_path / "out").returncode == 0
    assert rounds_by_m(tmp_path / "out") == whole

    (file,) = (tmp_path / "out").glob("*.job2.jsonl")
    os.truncate(file, file.stat().st_size - 200)
    result = narrowbench(*command, "--out", tmp_path / "out", "--resume")
    assert result.returncode == 0, result.stderr
    assert "," not in result.stderr.partition("Submitted ")[2].partition(". Logs")[0]
    assert rounds_by_m(tmp_path / "out") == whole


def test_an_array_shares_one_plan_and_folder_and_has_the_settings(cluster, tmp_path):
    options = ["--slurm-jobs=2", "--slurm-partition=long", "--slurm-account=lab"]
    options += ["--slurm-time=1:30:00", "--slurm-option=comment=it's $(mine)"]
    result = narrowbench(*PLAN, *ON_CPU, *options, "--out", "my results", cwd=tmp_path)

    out = tmp_path / "my results"
    assert result.returncode == 0, result.stderr
    assert_complete(out)
    by_job = [(out / f"torch-2.16.0.job{job}.jsonl").read_text() for job in (1, 2)]
    assert [[m for m in "1234" if f'{{"m":{m},' in text] for text in by_job] == [
        ["1", "3"],
        ["2", "4"],
    ]
    assert len(records(out, "run")) == 1
    shown = slurm("scontrol", "show", "job")
    for setting in ("Partition=long", "Account=lab", "TimeLimit=01:30:00", "Comment=it's $(mine)"):
        assert shown.count(setting) == 2
    assert not any(str(tmp_path) in file.read_text() for file in out.rglob("*.*"))


@pytest.mark.parametrize("how", [["scontrol", "requeue"], ["scancel", "--signal=USR2"]])
def test_a_job_that_is_preempted_or_nears_its_limit_is_requeued_and_resumes(held, how):
    host, hold, out = held
    kept, job = stored_lines(out), slurm("squeue", "-h", "-o%i")
    slurm(*how, job)
    wait_until(lambda: slurm("squeue", "-h", "-o%T") == "PENDING")
    hold.unlink()

    assert host.wait() == 0
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert_complete(out, kept)


def test_ctrl_c_cancels_the_jobs_and_the_run_resumes_with_more_of_them(held, private_cache):
    host, hold, out = held
    host.send_signal(signal.SIGINT)
    assert host.wait() == 130
    assert (slurm("squeue", "-h"), processes_with(str(private_cache))) == ("", [])
    kept = stored_lines(out)
    hold.unlink()
    assert narrowbench(*RUN, "--slurm-jobs=3", "--out", out, "--resume").returncode == 0
    assert_complete(out, kept)


def test_jobs_outlive_a_lost_terminal_and_are_not_submitted_twice(held, tmp_path):
    host, hold, out = held
    host.kill()
    host.wait()
    with (said := tmp_path / "said").open("w") as file:
        again = start_narrowbench(*RUN, "--slurm", "--out", out, "--resume", stderr=file)
    wait_until(lambda: "an earlier command submitted" in said.read_text())
    hold.unlink()
    assert again.wait() == 0
    assert "Submitted" not in said.read_text()
    assert_complete(out)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--slurm-gpu-type=h100", "Job 1 failed: cannot benchmark without a GPU"),
        ("--slurm-gpu-type=b200", "Slurm refused the jobs"),
        ("--slurm-partition=absent", "nvalid partition"),
    ],
)
def test_a_job_that_cannot_run_says_why(cluster, tmp_path, option, message):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = narrowbench("run", "torch", *ON_CPU[2:], option, "--out", tmp_path, env=hidden)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("10:30", 11), ("1:30:00", 90), ("1-2", 1560), ("1-0:5", 1445), ("0-1:0:1", 61)],
)
def test_a_time_limit_is_read_as_sbatch_reads_it(text, minutes):
    assert Cluster(time_limit=text).minutes == minutes


def test_a_users_way_of_asking_for_memory_or_gpus_replaces_ours():
    options = Cluster(options=["--mem_per_cpu=4G", "gpus=1", "exclusive"]).sbatch_options("cuda")
    assert options.keys() == {"mem-per-cpu", "gpus", "exclusive", "cpus-per-task", "requeue"}
    with pytest.raises(UsageError, match="account holds a control character"):
        Cluster(account="lab\ntouch x").sbatch_options("cuda")


@pytest.mark.parametrize(
    ("option", "asked"),
    [
        ("qos=short", {"gres": "gpu:h100:1"}),
        ("gpus=1", {"gpus": "h100:1"}),
        ("gpus=h100:1", {"gpus": "h100:1"}),
        ("gpus_per_node=2", {"gpus-per-node": "h100:2"}),
        ("gpus-per-task=1", {"gpus-per-task": "h100:1"}),
        ("gpus-per-socket=1", {"gpus-per-socket": "h100:1"}),
        ("gres=gpu", {"gres": "gpu:h100:1"}),
        ("gres=gpu:h100", {"gres": "gpu:h100:1"}),
        ("gres=scratch:10G,gpu:2", {"gres": "scratch:10G,gpu:h100:2"}),
        ("gres=scratch:10G", {"gres": "scratch:10G,gpu:h100:1"}),
        ("gres=shard:4", {"gres": "shard:h100:4"}),
        ("tres-per-task=gres/gpu=1", {"tres-per-task": "gres/gpu:h100=1"}),
    ],
)
def test_the_gpu_type_joins_the_users_way_of_asking(option, asked):
    options = Cluster(gpu_type="h100", options=[option]).sbatch_options("cuda")
    assert {k: v for k, v in options.items() if k.startswith(("gres", "gpus", "tres"))} == asked


@pytest.mark.parametrize("option", ["gpus=a100:1", "gres=gpu:1g.10gb:1", "gres=gpu:2080ti"])
def test_two_gpu_types_are_refused(option):
    with pytest.raises(UsageError, match=f"{option} contradicts --slurm-gpu-type h100"):
        Cluster(gpu_type="h100", options=[option]).sbatch_options("cuda")


@pytest.mark.parametrize("option", ["gpus=1", "gpus-per-node=1", "gpus-per-task=1", "gres=gpu"])
def test_slurm_itself_sees_the_type(cluster, option):
    def is_accepted(gpu_type):
        options = Cluster(gpu_type=gpu_type, options=[option]).sbatch_options("cuda")
        flags = [f"--{name}={value}" for name, value in options.items() if value is not True]
        command = ["sbatch", "--test-only", "--nodes=1", "--ntasks=1", *flags, "--wrap=true"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    assert (is_accepted("h100"), is_accepted("b200")) == (True, False)


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--slurm-time=soon", 2, "is not MINUTES"),
        ("--slurm-time=1", 2, "at least 3 minutes"),
        ("--slurm-option=array=0-9", 2, "not an sbatch option that can be set"),
        ("--slurm-gpu-type=h100", 2, "contradicts --device cpu"),
        ("--slurm", 1, "sbatch is not on the PATH"),
    ],
)
def test_nothing_runs_here_when_slurm_cannot_be_used(
    monkeypatch, tmp_path, capsys, option, status, message
):
    monkeypatch.setenv("PATH", "")
    assert cli.main([*map(str, RUN), option, f"--out={tmp_path}/out"]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
