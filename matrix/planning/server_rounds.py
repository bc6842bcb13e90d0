"""The servers of `advise`, which run one at a time once the lone layers have had their rounds."""

from dataclasses import dataclass
from pathlib import Path

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import Run
from narrowbench.harness.records.servers import ServerJob
from narrowbench.matrix.catalog.environments.engines import load_engines
from narrowbench.matrix.catalog.models import truncation
from narrowbench.matrix.planning.rounds import RoundPolicy, Times
from narrowbench.reports.analysis.advice.backend_results import AdviceResults
from narrowbench.reports.analysis.advice.engines import TILES
from narrowbench.reports.analysis.advice.server_results import choices_of
from narrowbench.reports.analysis.advice.server_search import ServerSearch
from narrowbench.reports.results.load import load_results


@dataclass(frozen=True)
class ServerRounds:
    layers: RoundPolicy
    verifies: bool

    @property
    def label(self) -> tuple[str, str]:
        return self.layers.label

    def next_cells(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return self.layers.next_cells(share, times, folder) or self._next_server(folder)

    def lacking(self, share: list[Cell], times: Times, folder: Path) -> list[Cell]:
        return self.layers.lacking(share, times, folder) or self._next_server(folder)

    def environments(self, plan: list[Cell], lacking: list[Cell]) -> set[str]:
        return {cell.env for cell in plan if lacking}

    def _next_server(self, folder: Path) -> list[Cell]:
        return next(iter(coming_servers(folder, self.verifies)), [])


def coming_servers(folder: Path, verifies: bool) -> list[list[Cell]]:
    """Give the cells of this folder's next server, and of each that is likely to follow."""
    results = load_results([folder])
    (run,) = results.runs.values()
    evidence = AdviceResults(results, run, load_engines().engines)
    started = {row.env for row in results.measurements if row.process}
    searches = [ServerSearch(evidence, env) for env in evidence.engines if env in started]
    searching = [cells for search in searches for cells in search.to_search()]
    return searching or [cells for search in searches if verifies for cells in search.to_verify()]


def server_job(run: Run, cell: Cell) -> ServerJob:
    """Give the server that a cell names. It has the printed flags, but for sharing the model."""
    question, choices = run.question, choices_of(cell.impl)
    assert question is not None
    vendor = next(env.vendor for env in run.environments if env.name == cell.env)
    engine = load_engines().engines[vendor]
    stages = int(choices.pop(engine.pp_flag or "", 1))
    share = truncation.share_of(truncation.checkpoint_of(question.model, question.files), 1, stages)
    settings = engine.settings(choices)
    return ServerJob(
        vendor=vendor,
        files=truncation.files_of(share),
        arguments=[*engine.quantization(question.side_file_method), *settings.arguments],
        variables=settings.variables,
        tile_files=question.tiles.files if question.tiles and TILES in choices else {},
    )
