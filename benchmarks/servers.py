"""Measure a model's server in the steps that `estimate` is fitted to and judged on.

    python -m benchmarks.servers MODEL ENV --out DIR [--python PATH] [--flag NAME=VALUE]...

DIR is an ordinary results folder. Only a server with no --flag counts for `estimate`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.results import METHODS
from narrowbench.matrix.execution.execute import execute
from narrowbench.matrix.execution.options import ExecutionOptions
from narrowbench.matrix.planning.advice import Effort, plan_advice
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.matrix.planning.selection import Selection
from narrowbench.reports.analysis.advice.engines import Choices
from narrowbench.reports.analysis.advice.server_results import (
    SEARCH_ROUND,
    launch_name,
    server_cells,
)

TRAFFIC = Traffic(users=[32])
# As sequences, new tokens and context.
STEPS = [
    *[(1, tokens, tokens) for tokens in (1024, 4096, 8192)],
    *[(1, 1, 1024), (8, 1, 8192), (32, 1, 2048), (128, 1, 1024)],
]


def one_server(model: str, env_name: str, choices: Choices) -> RunSpec:
    effort = Effort(rounds=2, traffic=TRAFFIC)
    spec = plan_advice([env_name], Selection(models=[model]), METHODS["cuda"], effort, None)
    (env,) = spec.envs
    cells = server_cells(TRAFFIC, STEPS, env.name, launch_name(env.vendor, choices), SEARCH_ROUND)
    return replace(spec, plan=cells, max_rounds=SEARCH_ROUND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("env")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--python", action="append", default=[])
    parser.add_argument("--flag", action="append", default=[], help="as moe-backend=triton")
    given = parser.parse_args()
    options = ExecutionOptions(out=given.out, resume=True, pythons=given.python)
    choices = dict(flag.split("=", 1) for flag in given.flag)
    execute(one_server(given.model, given.env, choices), options)


if __name__ == "__main__":
    main()
