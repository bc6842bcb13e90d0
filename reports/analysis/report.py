"""What every format is made from. Each part is derived once, when first asked for."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from narrowbench.harness.records.operations import servers
from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.collate import collate
from narrowbench.reports.analysis.recommendations import Findings
from narrowbench.reports.analysis.sections import Section, split_sections
from narrowbench.reports.results.load import Results


@dataclass(frozen=True)
class Report:
    results: Results
    baselines: list[str] = field(default_factory=list)
    models: list[PlannedModel] = field(default_factory=list)

    @cached_property
    def frame(self) -> pd.DataFrame:
        return collate(self.results)

    @cached_property
    def sections(self) -> list[Section]:
        # The advice shows the servers' rows. They are no kernels, and have no checked error.
        return split_sections(self.frame[self.frame["suite"] != servers.SUITE])

    @cached_property
    def findings(self) -> list[Findings]:
        """Give the findings of each section."""
        return list(map(Findings, self.sections))

    @cached_property
    def likely_models(self) -> list[PlannedModel]:
        """Give the models with a weight or an attention layer that some case has.

        Matching a model in full is far slower.
        """
        shapes = dict(zip(self.frame["shape"].tolist(), self.frame["sizes"].tolist(), strict=True))
        sides = {
            frozenset(pair)
            for rest in {tuple(sizes.values())[1:] for sizes in shapes.values()}
            for pair in itertools.combinations(rest, 2)
        }
        return [
            model
            for model in self.models
            if any(frozenset((w.n, w.k)) in sides for w in model.weights)
            or any(
                frozenset((x.case["heads"], x.case["head_dim"])) in sides for x in model.attention
            )
        ]

    def of_run(self, name: str) -> "Report":
        run = self.results.runs[name]
        results = replace(
            self.results,
            runs={name: run},
            processes=[item for item in self.results.processes if item.run == name],
            measurements=[item for item in self.results.measurements if item.run == name],
        )
        return Report(results, self.baselines, self.models)

    @property
    def title(self) -> str:
        devices = ("CPU run" if gpu == "CPU" else gpu for gpu in self.frame["gpu"].unique())
        return f"narrowbench: {', '.join(devices)}"
