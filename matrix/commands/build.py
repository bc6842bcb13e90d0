"""`narrowbench build`."""

from narrowbench.matrix.base import source, terminal
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.matrix.execution.installing import Downloads
from narrowbench.matrix.runners import Runner
from narrowbench.matrix.runners.choice import builder


def build(envs: list[Environment], kind: str) -> None:
    """Build each environment.

    Every lock is read, and every engine reached, before the first long build.
    """
    locks = {env.name: read_lock(env) for env in envs}
    runners = {name: builder(kind, name, lock) for name, lock in locks.items()}
    for env in envs:
        runner = runners[env.name]
        print(runner.location, runner.build(terminal.say))
        fetch_downloads(env, locks[env.name], runner)


def fetch_downloads(env: Environment, lock: Lock, runner: Runner) -> Downloads:
    """Fetch what the environment needs beside its wheels, for any GPU."""
    with workspace() as stage:
        source.stage_harness(stage)
        downloads = Downloads.needed(env, lock, runner, stage, None)
    downloads.fetch(terminal.say)
    return downloads
