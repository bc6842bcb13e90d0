"""What every format is made from. Each part is derived once, when first asked for."""

from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from narrowbench.harness.records.results import PlannedModel
from narrowbench.reports.analysis.collate import collate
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
        return split_sections(self.frame)

    @property
    def title(self) -> str:
        devices = ("CPU run" if gpu == "CPU" else gpu for gpu in self.frame["gpu"].unique())
        return f"narrowbench: {', '.join(devices)}"
