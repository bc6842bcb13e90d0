"""`narrowbench tune --dry-run`: say what would be tuned. It writes nothing, and needs no GPU."""

from narrowbench.harness.records.cases import shape_text
from narrowbench.harness.records.tiles import RECORD_FILE
from narrowbench.matrix.base import terminal
from narrowbench.matrix.commands.dry_run import environment_table
from narrowbench.matrix.commands.tune import output
from narrowbench.matrix.commands.tune.evaluator import tokens_of
from narrowbench.matrix.commands.tune.layers import TuningPlan, TuningTarget
from narrowbench.matrix.execution import store
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.reports.tables.table import Table


def preview(plan: TuningPlan, execution: ExecutionOptions) -> None:
    folder, (env,) = store.choose_folder(execution.out, resume=False), plan.spec.envs
    output.require_free(folder, [RECORD_FILE])
    headers = ["Layer", "Shape", "Format", "Token counts"]
    layers = Table(f"Experts of {plan.model}", headers, list(map(_row, plan.targets)))
    terminal.show_tables([layers, environment_table(plan.spec, execution, {env.name})])
    terminal.say(
        f"Dry run: tiles for {env.name}, which it reads under {plan.engine.flag}, would go to "
        f"{folder}. Nothing was written."
    )


def _row(target: TuningTarget) -> list[str]:
    case = target.cells[0].case
    shape = shape_text({axis: case[axis] for axis in ("n", "k", "experts", "top_k")})
    counts = ", ".join(str(tokens_of(cell)) for cell in target.cells)
    return [target.name, shape, str(case["format"]), counts]
