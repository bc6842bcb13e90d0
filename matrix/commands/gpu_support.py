"""Which kernels each kind of GPU would run, from what is recorded beside the locks."""

from collections import defaultdict

from narrowbench.harness.records.cases import format_of
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.job import adapter_key
from narrowbench.harness.records.operations import describe
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.environments.evidence import Evidence, read_evidence
from narrowbench.matrix.catalog.environments.vendors import Environment, Matrix
from narrowbench.matrix.catalog.gpus import GpuModel, names_by_capability
from narrowbench.matrix.planning.run_spec import RunSpec
from narrowbench.reports.tables.table import Table

_HARDWARE, _CONTRACT, _UNKNOWN = "Run on hardware", "Only contract-checked", "Not checked"


def kernels_on(gpu: GpuModel, spec: RunSpec, cells: list[Cell]) -> Table:
    """Tabulate the planned kernels that this GPU would run, by operation and format."""
    evidence = {env.name: read_evidence(env, spec.locks.get(env.name)) for env in spec.envs}
    found: dict[tuple[str, str], dict[str, dict[str, None]]] = {}
    # Two releases of one vendor are proven apart.
    has_twins = len({env.vendor for env in spec.envs}) < len(spec.envs)
    for cell in (cell for cell in cells if cell.role == "contender"):
        own = found.setdefault((cell.op, format_of(cell.case) or ""), defaultdict(dict))
        if proof := _proof(evidence[cell.env], cell, gpu.capability):
            own[proof][cell.impl + f"@{cell.env}" * has_twins] = None
    proofs = [
        x for x in (_HARDWARE, _CONTRACT, _UNKNOWN) if any(x in own for own in found.values())
    ]
    rows = [
        [*work, *(", ".join(own.get(proof, ())) for proof in proofs)]
        for work, own in found.items()
        if own
    ]
    idle = [f"{op} ({form})" if form else op for (op, form), own in found.items() if not own]
    ops = dict.fromkeys(op for (op, _), own in found.items() if own)
    caption = [
        *(f"{op}: {describe(op).title}." for op in ops),
        f"Nothing would run for {', '.join(idle)}." * bool(idle),
        "For attention, add --suite attention." * all(op != "attention" for op, _ in found),
        "A run would try every kernel that is listed." * (_UNKNOWN not in proofs and bool(rows)),
        f"{_HARDWARE} means on some GPU of this capability, perhaps in another format."
        * (_HARDWARE in proofs),
        "Contract-checked means that its call was checked on a CPU, but not yet run on such a GPU."
        * (_CONTRACT in proofs),
        "Whether those not checked would run shows only in the run." * (_UNKNOWN in proofs),
        *map(_driver_note, (env for env in spec.envs if env.ptx_cuda)),
    ]
    title = f"Kernels on the {gpu.name}, compute capability {gpu.capability}"
    rows = rows or [["none", ""]]
    return Table(title, ["Operation", "Format", *proofs], rows, (), " ".join(filter(None, caption)))


def _driver_note(env: Environment) -> str:
    return (
        f"Marlin in {env.name} needs a driver for CUDA {env.ptx_cuda}. With an older one, it runs "
        "only on data-centre GPUs, through NVIDIA's compatibility libraries."
    )


def _proof(evidence: Evidence, cell: Cell, capability: str) -> str | None:
    if not evidence.may_run(cell.op, cell.impl, capability, format_of(cell.case)):
        return None
    if evidence.level(cell.op, cell.impl, capability) == "hardware":
        return _HARDWARE
    checked = evidence.contract_checked.get(adapter_key(cell.op, cell.impl), [])
    return _CONTRACT if capability in checked else _UNKNOWN


def support_table(matrix: Matrix) -> Table:
    """Count, for each kind of GPU, the default engines' kernels by how far they are proven."""
    envs = matrix.select(list(load_engines().engines))
    proven, rows = list(map(read_evidence, envs)), []
    for capability, names in names_by_capability().items():
        ran = checked = 0
        for evidence in proven:
            on_hardware, by_contract = (
                {key for key, capabilities in proofs.items() if capability in capabilities}
                for proofs in (evidence.run_on_hardware, evidence.contract_checked)
            )
            ran, checked = ran + len(on_hardware), checked + len(by_contract - on_hardware)
        rows.append([", ".join(names), capability, str(ran), str(checked)])
    caption = (
        f"Kernels of {' and '.join(env.name for env in envs)}. "
        "A run on one GPU counts for its whole row. A row with none has not been checked."
    )
    return Table("GPUs", ["GPU", "Capability", _HARDWARE, _CONTRACT], rows, (1, 2, 3), caption)
