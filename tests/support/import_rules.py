"""A contract for import-linter, whose own contracts can only forbid what they name."""

import sys

from importlinter import Contract, ContractCheck, fields, output


def within(module, package):
    return module == package or module.startswith(f"{package}.")


class Allowlist(Contract):
    """`source` may import itself, the standard library and `allowed`, which may be "A -> B"."""

    source = fields.StringField()
    allowed = fields.ListField(subfield=fields.StringField(), default=[])

    def check(self, graph, verbose):
        packages = [self.source, *self.allowed, *sys.stdlib_module_names]
        pairs = [rule.split(" -> ") for rule in self.allowed if " -> " in rule]
        breaches = sorted(
            f"{importer} -> {imported}"
            for importer in graph.modules
            if within(importer, self.source)
            for imported in graph.find_modules_directly_imported_by(importer)
            if not any(within(importer, own) and imported == other for own, other in pairs)
            and not any(within(imported, package) for package in packages)
        )
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
