"""Run the adapters of one environment against one pretended GPU."""

import functools
import importlib
import site
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from narrowbench.harness import adapters
from narrowbench.harness.adapters import Adapter, Capability
from narrowbench.harness.checking.trials import quick_check
from narrowbench.harness.fake_gpu.device import CudaMeansCpu, pretend_gpu
from narrowbench.harness.fake_gpu.driver import ensure_driver
from narrowbench.harness.fake_gpu.launches import Launches, NoOutputError
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.records.cases import format_of
from narrowbench.harness.records.cells import Cell, UnmetNeedError, UnsupportedError
from narrowbench.harness.records.job import Clause, adapter_key, vendor_package
from narrowbench.harness.worker.contract.read_only import forbid_writes
from narrowbench.harness.worker.tuning.contract import check_tile_files


def check_adapters(
    capability: str, cells: list[dict[str, Any]], addresses: dict[str, str], tunable: dict[str, str]
) -> Iterator[Clause]:
    """Call each cell's adapter. `tunable` has, by engine, the adapter that reads its tile files.

    Libraries look at the GPU when imported, so each capability needs its own process.
    """
    major, minor = map(int, capability.split("."))
    forbid_writes(site.getsitepackages())
    ensure_driver()
    pretend_gpu((major, minor))
    check = _AdapterCheck((major, minor))
    for cell in (Cell(**fields) for fields in cells):
        address = addresses[adapter_key(cell.op, cell.impl)]
        clause = clause_of(cell.op, cell.impl, functools.partial(check.run, cell, address))
        yield replace(clause, format=format_of(cell.case))
    for name, hooks in check.vendors.items():
        for comparison in getattr(hooks, "COMPARISONS", []):
            yield clause_of("layouts", name, functools.partial(check.compare, comparison))
        if name in tunable and any(fields["op"] == "moe" for fields in cells):
            arguments = name, tunable[name], check.launches.watching
            yield clause_of("tile files", name, functools.partial(check_tile_files, *arguments))


def contract_hooks(vendor: str) -> ModuleType | None:
    """Give the `contract.py` of a vendor's package, if it has one."""
    name = f"narrowbench.{vendor_package(vendor)}"
    is_package = hasattr(importlib.import_module(name), "__path__")
    has_hooks = is_package and find_spec(f"{name}.contract")
    return importlib.import_module(f"{name}.contract") if has_hooks else None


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
        self._capability, self.launches = capability, Launches()
        self.launches.compile_triton_instead()
        self.vendors: dict[str, ModuleType] = {}

    def run(self, cell: Cell, address: str) -> list[str]:
        """Give what the adapter would have launched."""
        adapter: Adapter = adapters.load(address)
        adapter.needs.admit(cell.case, self._capability, lift_gates=False)
        problem = OPERATIONS[cell.op].build(cell.case, torch.device("cpu"))
        self._set_up(address.partition(":")[0].split(".")[2])
        with self.launches.watching():
            try:
                kernel = adapter.prepare(problem.inputs)
            except NoOutputError as end:
                return [str(end)]
            # Only what the timed call launches counts.
            seen = self.launches.seen = []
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
        if vendor not in self.vendors and (hooks := contract_hooks(vendor)):
            with CudaMeansCpu():
                hooks.set_up(self.launches)
            self.vendors[vendor] = hooks
