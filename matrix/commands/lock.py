"""`narrowbench lock`."""

from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments import releases
from narrowbench.matrix.catalog.environments.locks import read_lock, write_lock
from narrowbench.matrix.catalog.environments.user_matrix import is_repeated
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix


def lock(matrix: Matrix, names: list[str], *, upgrade: bool) -> None:
    matrix = matrix.including(releases.named_releases(matrix, names))
    for env in matrix.select(names) if names else _own_pins(matrix):
        if env.modelled_on:
            made = releases.provide(matrix, env, upgrade=upgrade)
        elif is_repeated(matrix, env):
            made = read_lock(env)
        else:
            made = write_lock(env, upgrade=upgrade)
        print(env.name, made.digest)


def _own_pins(matrix: Matrix) -> list[Environment]:
    """Give the pins to lock: only the user's, if they have a matrix file.

    Someone who locks their own pins does not mean to rewrite the built-in locks.
    """
    if not matrix.user_files:
        return matrix.environments()
    envs = [env for env in matrix.environments() if env.matrix_file or is_repeated(matrix, env)]
    if not envs:
        raise UsageError("your matrix adds no pin, so there is nothing to lock")
    return envs
