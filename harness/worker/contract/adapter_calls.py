"""Run the adapters of one environment against one pretended GPU."""

import functools
import importlib
import site
import traceback
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters import Adapter, Capability
from narrowbench.harness.checking.trials import quick_check
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cells import Cell, UnmetNeedError, UnsupportedError
from narrowbench.harness.records.job import Clause, adapter_key
from narrowbench.harness.worker.contract.driver import ensure_driver
from narrowbench.harness.worker.contract.launches import Launches, NoOutputError
from narrowbench.harness.worker.contract.pretend import CudaMeansCpu, pretend_gpu
from narrowbench.harness.worker.contract.read_only import forbid_writes
from narrowbench.harness.worker.tuning.contract import check_tile_files, has_tiles


def check_adapters(
    capability: str, cells: list[dict[str, Any]], addresses: dict[str, str]
) -> Iterator[Clause]:
    """Libraries look at the GPU when imported, so each capability needs its own process."""
    major, minor = map(int, capability.split("."))
    forbid_writes(site.getsitepackages())
    ensure_driver()
    pretend_gpu((major, minor))
    check = _AdapterCheck((major, minor))
    for cell in (Cell(**fields) for fields in cells):
        address = addresses[adapter_key(cell.op, cell.impl)]
        yield clause_of(cell.op, cell.impl, functools.partial(check.run, cell, address))
    for name, hooks in check.vendors.items():
        for comparison in getattr(hooks, "COMPARISONS", []):
            yield clause_of("layouts", name, functools.partial(check.compare, comparison))
        if has_tiles(name) and any(fields["op"] == "moe" for fields in cells):
            watching = check._launches.watching
            yield clause_of("tile files", name, functools.partial(check_tile_files, name, watching))


def clause_of(op: str, impl: str, attempt: Callable[[], list[str]]) -> Clause:
    try:
        return Clause(op=op, impl=impl, status="ok", details=attempt())
    except UnsupportedError as refusal:
        return Clause(
            op=op,
            impl=impl,
            status="unsupported",
            details=[str(refusal)],
            is_unmet_need=isinstance(refusal, UnmetNeedError),
        )
    except Exception as error:
        traceback.print_exc()
        return Clause(
            op=op, impl=impl, status="error", details=[f"{type(error).__name__}: {error}"]
        )


class _AdapterCheck:
    def __init__(self, capability: Capability) -> None:
        self._capability, self._launches = capability, Launches()
        self._launches.compile_triton_instead()
        self.vendors: dict[str, ModuleType] = {}

    def run(self, cell: Cell, address: str) -> list[str]:
        """Give what the adapter would have launched."""
        adapter: Adapter = adapters.load(address)
        adapter.needs.admit(cell.case, self._capability, lift_gates=False)
        problem = OPERATIONS[cell.op].build(cell.case, torch.device("cpu"))
        self._set_up(address.partition(":")[0].rpartition(".")[2])
        with self._launches.watching():
            try:
                kernel = adapter.prepare(problem.inputs)
            except NoOutputError as end:
                return [str(end)]
            # Only what the timed call launches counts.
            seen = self._launches.seen = []
            try:
                output = kernel.decode(kernel.run())
            except NoOutputError as end:
                return list(seen) or [str(end)]  # The next adapter would add to it.
        if seen:
            problem.judge.check_form(output)
            return [*seen, "output layout"]
        quick_check(kernel, problem)
        return ["values, on the CPU"]

    def compare(self, comparison: Callable[[], str]) -> list[str]:
        with CudaMeansCpu():
            return [comparison()]

    def _set_up(self, vendor: str) -> None:
        name = f"{__package__}.vendors.{vendor}"
        if vendor not in self.vendors and find_spec(name):
            hooks = importlib.import_module(name)
            with CudaMeansCpu():
                hooks.set_up(self._launches)
            self.vendors[vendor] = hooks
