"""`narrowbench list`."""

from matrix.config import Implementation, Matrix, Suite
from reports.table import Table


def listing(matrix: Matrix, suites: dict[str, Suite]) -> list[Table]:
    return [_environments(matrix), _suites(suites), _implementations(matrix)]


def _environments(matrix: Matrix) -> Table:
    rows = [
        [env.name, env.vendor if env.is_default else "", ", ".join(env.implementations)]
        for env in matrix.environments()
    ]
    return Table("Environments", ["Name", "Short name", "Implementations"], rows)


def _suites(suites: dict[str, Suite]) -> Table:
    rows = [
        [
            name,
            f"{len(suite.shapes)} ({len(suite.quick_shapes)} quick)",
            " ".join(f"{field}={','.join(values)}" for field, values in suite.fields.items()),
            suite.description,
        ]
        for name, suite in suites.items()
    ]
    return Table("Suites", ["Name", "Shapes", "--set (default first)", "Work"], rows)


def _implementations(matrix: Matrix) -> Table:
    rows = [
        [name, op, _evidence(implementation)]
        for op, table in matrix.implementations.items()
        for name, implementation in table.items()
    ]
    return Table("Implementations", ["Name", "Operation", "Evidence"], rows)


def _evidence(implementation: Implementation) -> str:
    if not implementation.run_on:
        return "not yet run on hardware"
    proven = f"run on compute capability {', '.join(implementation.run_on)}"
    if implementation.unproven:
        return f"{proven}; {implementation.unproven}: not yet run on hardware"
    return proven
