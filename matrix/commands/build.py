"""`narrowbench build`."""

from narrowbench.matrix.base import terminal
from narrowbench.matrix.catalog.locks import read_lock
from narrowbench.matrix.catalog.vendors import Environment
from narrowbench.matrix.runners.choice import builder


def build(envs: list[Environment], kind: str) -> None:
    """Every lock is read, and every engine reached, before the first long build."""
    locks = {env.name: read_lock(env) for env in envs}
    for runner in [builder(kind, name, lock) for name, lock in locks.items()]:
        print(runner.location, runner.build(terminal.say))
