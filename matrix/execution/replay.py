"""The command that repeats a wrong cell's check, with the same values."""

import glob
import shlex

from narrowbench.harness.records.cases import fields_text, shape_text
from narrowbench.harness.records.operations import describe
from narrowbench.harness.records.results import Measurement, Run
from narrowbench.harness.records.routing import counts_file
from narrowbench.matrix.catalog.environments.vendors import Matrix
from narrowbench.matrix.catalog.user_kernels.discovery import source_of

_STORED = "user"


def replay_fields(row: Measurement, run: Run, matrix: Matrix) -> dict[str, str]:
    """Give a reason's fields for it. A user's files are named as the results folder stores them."""
    words = [
        "narrowbench",
        "run",
        row.env,
        "--suite",
        row.suite,
        "--impl",
        row.impl,
        *case_options(row, run),
    ]
    files = [("--matrix", name) for name in run.user_files if name == "matrix.toml"]
    if matrix.is_users(row):
        address = matrix.implementations[row.op][row.impl].adapter
        files.append(("--kernel", source_of(address, run.user_files)))
    words += [word for option, name in files for word in (option, f"{_STORED}/{name}")]
    words += ["--device", "cpu"] * (run.device == "cpu") + ["--lift-gates"] * run.lift_gates
    words += ["--seed", str(row.check_seed)]
    place = {"replay_in": "results"} if any(f"{_STORED}/" in word for word in words) else {}
    return {"replay": shlex.join(words), **place}


def case_options(row: Measurement, run: Run, stored_in: str = _STORED) -> list[str]:
    operation, sizes = describe(row.op), row.parts.sizes
    # A field that has one value only needs no saying.
    fields = {
        name: value
        for name, value in row.case.items()
        if len(operation.choices.get(name, ())) > 1
        or (isinstance(value, int) and name not in sizes)
    }
    if (stored := counts_file(str(row.case.get("routing")))) in run.user_files:
        fields["routing"] = f"{stored_in}/{stored}"
    shape = ["--shape", shape_text(sizes)]
    if "tensor" in row.case:
        fields["inputs"] = f"{fields['inputs']}:{glob.escape(str(row.case['tensor']))}"
        shape = ["--m", str(sizes[operation.axes[0]])] if operation.weight else []
    return [*shape, *(word for field in fields_text(fields.items()) for word in ("--set", field))]
