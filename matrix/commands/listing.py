"""`narrowbench list`."""

from collections import defaultdict

from narrowbench.harness.records.cases import shape_form
from narrowbench.harness.records.operations import describe
from narrowbench.matrix.catalog.environments.evidence import read_evidence
from narrowbench.matrix.catalog.environments.releases import cached_releases
from narrowbench.matrix.catalog.environments.vendors import Matrix
from narrowbench.matrix.catalog.models.lookup import load_models, read_layers
from narrowbench.matrix.catalog.suites import Suite
from narrowbench.matrix.commands.gpu_support import support_table
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.planning.shapes import shapes_of
from narrowbench.reports.tables.table import Table


def listing(matrix: Matrix, suites: dict[str, Suite]) -> list[Table]:
    return [
        _environments(matrix, suites),
        support_table(matrix),
        _suites(suites),
        _operations(suites),
        _fields(suites),
        _models(),
        implementations(matrix, suites),
    ]


def _environments(matrix: Matrix, suites: dict[str, Suite]) -> Table:
    rows = [
        [env.name, env.vendor if env.is_default else "", ", ".join(matrix.runnable(suites, [env]))]
        for env in matrix.environments()
    ]
    caption = "Any other release works too, as VENDOR-VERSION."
    if cached := cached_releases(matrix):
        caption += f" These are locked already: {', '.join(cached)}."
    return Table("Environments", ["Name", "Short name", "Suites"], rows, caption=caption)


def _suites(suites: dict[str, Suite]) -> Table:
    rows = [
        [
            name,
            f"{len(shapes_of(suite, Selection()))} ({len(suite.quick_shapes)} quick)",
            suite.description,
        ]
        for name, suite in suites.items()
    ]
    return Table("Suites", ["Name", "Shapes", "Work"], rows)


def _operations(suites: dict[str, Suite]) -> Table:
    rows = [
        [item.name, shape_form(item.axes), item.title, ", ".join(item.arguments)]
        for suite in suites.values()
        for item in map(describe, suite.ops)
    ]
    return Table("Operations", ["Name", "Shape", "Work", "Arguments of your own kernel"], rows)


def _fields(suites: dict[str, Suite]) -> Table:
    rows = []
    for name, suite in suites.items():
        for field, values in suite.fields.items():
            defaults = suite.defaults.get(field, values[:1])
            others = [value for value in values if value not in defaults]
            others += ["FILE.safetensors"] if field == "inputs" else []
            others += ["any positive number"] if isinstance(values[0], int) else []
            rows += [[name, field, str(value), "yes"] for value in defaults]
            rows += [[name, field, str(value), ""] for value in others]
            rows += [
                [name, field, f"{alias} ({meaning.value} on {meaning.impl})", ""]
                for alias, meaning in suite.aliases.get(field, {}).items()
            ]
    return Table("Values of --set", ["Suite", "Field", "Value", "Default"], rows)


def _models() -> Table:
    rows = []
    for name in load_models().configs:
        layers = read_layers(name).layers
        formats = ", ".join(dict.fromkeys(layer.format for layer in layers))
        experts = next((f"{x.experts}, top {x.top_k}" for x in layers if x.experts), "")
        rows.append([name, formats, experts, " ".join(load_models().models.get(name, []))])
    headers = ["Name", "Formats", "Experts", "Swept weights, K x N (* is divided by the TP size)"]
    return Table("Models", headers, rows, caption="`narrowbench layers NAME` shows its layers.")


def implementations(matrix: Matrix, suites: dict[str, Suite]) -> Table:
    evidence = [(env, read_evidence(env)) for env in matrix.environments()]
    rows = []
    for op in (op for suite in suites.values() for op in suite.ops):
        for impl in matrix.implementations[op]:
            by_evidence = defaultdict(list)
            for env, known in evidence:
                if impl in env.implementations:
                    by_evidence[known.describe(op, impl)].append(env.name)
            rows += [[impl, op, ", ".join(envs), text] for text, envs in by_evidence.items()]
    return Table("Implementations", ["Name", "Operation", "Environments", "Evidence"], rows)
