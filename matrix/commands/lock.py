"""`narrowbench lock`."""

from narrowbench.matrix.catalog.locks import write_lock
from narrowbench.matrix.catalog.user_matrix import lockable
from narrowbench.matrix.catalog.vendors import Matrix


def lock(matrix: Matrix, names: list[str], *, upgrade: bool) -> None:
    for env in lockable(matrix, names):
        print(env.name, write_lock(env, upgrade=upgrade).digest)
