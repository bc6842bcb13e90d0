# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "nox>=2025.2.9",
#     "docker>=7.2",
#     "huggingface-hub>=0.34",
#     "jinja2>=3.1",
#     "matplotlib>=3.9",
#     "numpy>=2.0",
#     "nvidia-ml-py>=12.535",
#     "packaging>=23.2",
#     "pandas>=2.2",
#     "pip>=23.2",
#     "pydantic>=2.8",
#     "requests>=2.31",
#     "rich>=13.7",
#     "scipy>=1.13",
#     "submitit>=1.5.2",
#     "tabulate>=0.9",
#     "typer>=0.19",
#     "uv>=0.10",
#     "zstandard>=0.22",
# ]
# ///
"""Benchmark sessions. Options after `--` go to `narrowbench run`."""

import logging
import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import NarrowbenchError, UsageError
from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
from narrowbench.matrix.cli.demo import demo as run_demo

# nox opens the root logger to every level, and narrowbench's libraries run in its process.
logging.getLogger("nox").setLevel(logging.getLogger().level)
logging.getLogger().setLevel(logging.WARNING)

queued: list[str] = []


@nox.session(venv_backend="none")
def demo(session: nox.Session) -> None:
    """Run the torch environment's quick cases, on the CPU if there is no GPU."""
    with session.chdir(session.invoked_from):
        finish(session, run_demo(session.posargs))


def add_bench_session(name: str, pin: str) -> None:
    def bench(session: nox.Session) -> None:
        session.notify("collate")
        queued.append(pin)
        session.log(f"Queued {pin}; the collate session runs it.")

    bench.__doc__ = f"Benchmark {pin}."
    nox.session(name=f"bench-{name}", venv_backend="none", default=False)(bench)


# nox reads this file from its own folder, so a relative path must be the shell's.
if own_matrix := os.environ.get("NARROWBENCH_MATRIX"):
    own_matrix = str(Path(os.environ.get("PWD", ""), Path(own_matrix).expanduser()))
try:
    environments = open_matrix(Path(own_matrix) if own_matrix else None).environments()
except UsageError as error:
    sys.exit(f"narrowbench: {error}")

# A default pin has its full name too, which stays valid when the default moves on.
for environment in environments:
    for environment_name in environment.names:
        add_bench_session(environment_name, environment.name)


@nox.session(venv_backend="none", default=False)
def collate(session: nox.Session) -> None:
    """Run what the bench sessions queued and write one report. They call this themselves."""
    if not queued:
        session.error("Nothing is queued. Name only bench sessions: nox -s bench-sglang bench-vllm")
    with session.chdir(session.invoked_from):
        finish(session, cli.main(["run", *queued, *session.posargs]))


@nox.session(venv_backend="none", default=False)
def publish(session: nox.Session) -> None:
    """For contributors: pack reports/published, and remake its reports, evidence and fits."""
    from narrowbench.matrix.commands import publish as command

    try:
        command.publish()
    except NarrowbenchError as error:
        session.error(str(error))


def finish(session: nox.Session, status: int) -> None:
    if status:
        session.error(f"narrowbench ended with exit status {status}")
