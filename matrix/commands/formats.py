"""`narrowbench formats`."""

from statistics import fmean

from narrowbench.harness.records.cases import Case
from narrowbench.matrix.base import source
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.workspace import workspace
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.inputs import tensor_files
from narrowbench.matrix.execution.tasks import run_task, task_runners
from narrowbench.reports.tables import figures
from narrowbench.reports.tables.table import Table

_GENERATED = ["gaussian", "outliers"]
_SIZE = 1024


def error_table(inputs: list[str], runner_kind: str, pythons: list[str]) -> Table:
    tensors: list[tensor_files.StoredTensor] = []
    groups: dict[str, list[Case]] = {}
    for text in [one for given in inputs for one in tensor_files.split_inputs(given)] or _GENERATED:
        if tensor_files.SUFFIX in text.lower():
            chosen = tensor_files.select(text)
            tensors += chosen
            cases = [{"m": tensor.rows, "k": tensor.columns} | tensor.fields for tensor in chosen]
            name = text[text.rindex(chosen[0].file.name) :]
            groups[f"{name} ({len(cases)})"] = cases
        elif text.lower() in _GENERATED:
            groups[text.lower()] = [{"m": _SIZE, "k": _SIZE, "inputs": text.lower()}]
        else:
            raise UsageError(f"{text!r} is not gaussian, outliers or a {tensor_files.SUFFIX} file")
    tensor_files.require_distinct(tensors)

    matrix, cases = load_matrix(), [case for group in groups.values() for case in group]
    (runner,) = task_runners(matrix, matrix.select(["torch"]), runner_kind, pythons).values()
    with workspace() as stage:
        source.stage_harness(stage)
        tensor_files.stage_tensors(tensors, cases, stage)
        answer = run_task(runner, stage, "harness.worker.format_errors:measure", {"cases": cases})

    by_case, rows = iter(answer.records), []
    for name, group in groups.items():
        found = [next(by_case) for _ in group]
        for label in found[0]:
            means = map(fmean, zip(*(errors[label] for errors in found), strict=True))
            rows.append([name, label, *map(figures.error, means)])
    title = "Format error: relative L2, the mean over a file's matrices, computed on the CPU"
    return Table(title, ["Inputs", "Format", "Plain", "With Hadamard"], rows, (2, 3))
