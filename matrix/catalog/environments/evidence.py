"""How far each adapter of an environment is proven. `evidence.json`, beside its lock, keeps it.

`narrowbench contract` writes one half. `nox -s publish` derives the other from the
published results, so no adapter is said to have run without a row that shows it.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from narrowbench.harness.records.job import adapter_key
from narrowbench.harness.records.results import EvidenceLevel, Status
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock
from narrowbench.matrix.catalog.environments.vendors import Environment
from narrowbench.reports.results.writing import write_whole

if TYPE_CHECKING:
    from narrowbench.reports.results.load import Results

_FILE = "evidence.json"
# By adapter key, the compute capabilities.
Proofs = dict[str, list[str]]


@dataclass(frozen=True)
class Evidence:
    lock_digest: str
    contract_checked: Proofs = field(default_factory=dict)
    run_on_hardware: Proofs = field(default_factory=dict)
    # Why the contract check found no such kernel in this version, by adapter key.
    absent: dict[str, str] = field(default_factory=dict)
    wrong_on_hardware: Proofs = field(default_factory=dict)
    # By adapter key and format, where the format passed the check on fewer GPUs than its adapter.
    by_format: Proofs = field(default_factory=dict)

    def level(self, op: str, impl: str, capability: str | None) -> EvidenceLevel:
        key = adapter_key(op, impl)
        if capability in self.run_on_hardware.get(key, []):
            return "hardware"
        return "contract" if key in self.contract_checked else "none"

    def covers(self, capability: str | None) -> bool:
        """Tell whether the contract check pretended to be such a GPU. It says nothing of others."""
        return any(capability in own for own in self.contract_checked.values())

    def may_run(self, op: str, impl: str, capability: str | None, format: str | None) -> bool:
        key = adapter_key(op, impl)
        passed = self.by_format.get(f"{key} {format}", self.contract_checked.get(key))
        is_for_others = self.covers(capability) and passed is not None and capability not in passed
        return key not in self.absent and not is_for_others

    def describe(self, op: str, impl: str) -> str:
        key = adapter_key(op, impl)
        if key in self.absent:
            return f"absent: {self.absent[key]}"
        ran, checked = self.run_on_hardware.get(key, []), self.contract_checked.get(key, [])
        # A kernel that failed with its gate lifted has not had its trial.
        wrong = [x for x in self.wrong_on_hardware.get(key, []) if x in checked and x not in ran]
        outcomes = {"run": ran, "run, and never right,": wrong}
        proven = "; ".join(
            f"{outcome} on compute capability {', '.join(capabilities)}"
            for outcome, capabilities in outcomes.items()
            if capabilities
        )
        if not proven:
            return f"{'contract checked' if checked else 'unchecked'}; not yet run on hardware"
        # Only the contract check can show that a kernel is not meant for Blackwell.
        may_run_on_blackwell = not checked or any(map(_is_blackwell, checked))
        if may_run_on_blackwell and not any(map(_is_blackwell, ran + wrong)):
            return f"{proven}; Blackwell: not yet run on hardware"
        return proven


def _is_blackwell(capability: str) -> bool:
    return float(capability) >= 10


def read_evidence(env: Environment, lock: Lock | None = None) -> Evidence:
    """Read what is proven of an environment. What was shown for another lock does not count."""
    file = env.folder / _FILE
    try:
        digest = (lock or read_lock(env)).digest
    except UsageError:
        return Evidence("")
    try:
        found = Evidence(**json.loads(file.read_bytes())) if file.exists() else Evidence(digest)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} is damaged: {error}") from error
    return found if found.lock_digest == digest else Evidence(digest)


def write_evidence(env: Environment, evidence: Evidence) -> None:
    text = json.dumps(asdict(evidence), indent=1, sort_keys=True)
    # One line for each adapter.
    text = text.replace("\n   ", " ").replace("\n  ]", " ]")
    write_whole(env.folder / _FILE, f"{text}\n".encode())


def proofs_in(results: "Results", status: Status) -> dict[str, Proofs]:
    """Give, by lock digest, the adapters that have a row with this status from a GPU."""
    processes = {process.process: process for process in results.processes}
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in results.measurements:
        process = processes.get(row.process or "")
        if row.status == status and process and process.gpu and not row.is_server:
            found[process.lock_digest][adapter_key(row.op, row.impl)].add(process.gpu.capability)
    return {
        digest: {key: sorted(capabilities, key=float) for key, capabilities in proofs.items()}
        for digest, proofs in found.items()
    }
