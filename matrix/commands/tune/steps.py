"""From a layer to the tiles that are written: search, check, time afresh, confine, and prove."""

from dataclasses import replace
from statistics import median

from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.text import counted
from narrowbench.harness.records.tile_jobs import LoadFiles, TileTrial
from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.base import terminal
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.commands.tune.evaluator import TileEvaluator, tokens_of
from narrowbench.matrix.commands.tune.findings import Count, TunedLayer
from narrowbench.matrix.commands.tune.grid import Limits, grid
from narrowbench.matrix.commands.tune.layers import TuningTarget
from narrowbench.matrix.commands.tune.search import FINALISTS, Rung, Timings, search

# How far down its ranking a count looks for a tile that passes the check.
_MOST_CHECKED = 32
_EDGE_SAMPLES, _EDGE_SLACK = 12, 1.02


def open_layer(evaluator: TileEvaluator, target: TuningTarget) -> TunedLayer:
    found = evaluator.describe(target.cells[0])
    limits = Limits(
        format=str(target.cells[0].case["format"]),
        shared_bytes=found.shared_bytes,
        capability=found.gpu.capability if found.gpu else None,
    )
    counts = [
        Count(cell, Tile.of(found.schedule.at(tokens_of(cell)).up), grid(limits, tokens_of(cell)))
        for cell in target.cells
    ]
    return TunedLayer(target.name, found, counts)


def check_default(evaluator: TileEvaluator, counts: list[Count]) -> None:
    """Check the engine's own tiles, since a wrong one could pass as unbeaten."""
    trials = [TileTrial(count.cell, None) for count in counts]
    evaluator.compile(trials, with_probes=True)
    for trial in trials:
        evaluator.attempt(trial, "check")


def search_tiles(evaluator: TileEvaluator, counts: list[Count]) -> None:
    """Rank the tiles for each token count.

    The counts take each rung together, which gives every core something to compile.
    """
    searches = [search(count.grid, count.default) for count in counts]
    rungs = {place: next(own) for place, own in enumerate(searches)}
    while rungs:
        trials = [
            TileTrial(counts[i].cell, tile) for i, rung in rungs.items() for tile in rung.tiles
        ]
        if trials:
            tiles = counted(len(trials), "tile")
            terminal.say(f"  timing {tiles}, {len(evaluator.rejected)} rejected so far")
        evaluator.compile(trials)
        for place, rung in list(rungs.items()):
            try:
                rungs[place] = searches[place].send(_screen(evaluator, counts[place].cell, rung))
            except StopIteration as end:
                counts[place].ranking = end.value
                del rungs[place]


def _screen(evaluator: TileEvaluator, cell: Cell, rung: Rung) -> Timings:
    outcomes = {
        t: evaluator.attempt(TileTrial(cell, t), "screen", rung.samples) for t in rung.tiles
    }
    return {tile: outcome.samples_us for tile, outcome in outcomes.items() if outcome}


def check_finalists(evaluator: TileEvaluator, counts: list[Count]) -> None:
    """Check each count's fastest tiles, and choose the best that passes.

    The next in the ranking steps up for each that fails, here or at another count.
    """
    passed: list[dict[Tile, float]] = [{} for _ in counts]
    tried = [0] * len(counts)

    def finalists(count: Count) -> list[Tile]:
        return [tile for tile in count.ranking if tile not in evaluator.rejected][:FINALISTS]

    while due := [
        (place, TileTrial(count.cell, tile), tile)
        for place, count in enumerate(counts)
        for tile in finalists(count)
        if tile not in passed[place] and tried[place] < _MOST_CHECKED
    ]:
        evaluator.compile((trial for _, trial, _ in due), with_probes=True)
        for place, trial, tile in due:
            tried[place] += 1
            if outcome := evaluator.attempt(trial, "check"):
                passed[place][tile] = median(outcome.samples_us)
    for count, times in zip(counts, passed, strict=True):
        count.best = min(times.keys() - evaluator.rejected, key=times.__getitem__, default=None)


def retime(evaluator: TileEvaluator, counts: list[Count], turn: int) -> None:
    """Time each count's default and best tile for one round, in a fresh process.

    A search's own times flatter the tile that they chose.
    """
    evaluator.workers.renew()
    for count in counts:
        sides = [(None, count.default_us), *[(count.best, count.best_us)] * bool(count.best)]
        for tile, times in sides[:: -1 if turn % 2 else 1]:
            if outcome := evaluator.attempt(TileTrial(count.cell, tile), "time"):
                times.append(median(outcome.samples_us))


def reach(tokens: list[int], count: int) -> tuple[int, int]:
    """Give the first and last token counts that a tile tuned at `count` may serve.

    They reach from 3/4 to 3/2 of it, or half way to its neighbours. Powers of two leave no gap.
    """
    firsts = ((other + count) // 2 + 1 for other in tokens if other < count)
    lasts = ((other + count) // 2 for other in tokens if other > count)
    return max([3 * count // 4 + 1, *firsts]), min([3 * count // 2, *lasts])


def confine(evaluator: TileEvaluator, counts: list[Count]) -> None:
    """Set the span of token counts for each tile that gains.

    A tile's span reaches to an end only if it is right there, and no slower than the default.
    """
    tokens = [count.tokens for count in counts]
    ends = [(count, reach(tokens, count.tokens)) for count in counts if count.gains]
    evaluator.compile(
        TileTrial(_at(count.cell, end), tile)
        for count, own in ends
        for end in own
        for tile in (None, count.best)
    )
    for count, own in ends:
        first, last = (end if _holds(evaluator, count, end) else count.tokens for end in own)
        count.span = first, last


def _holds(evaluator: TileEvaluator, count: Count, tokens: int) -> bool:
    if tokens == count.tokens:
        return True
    trials = (TileTrial(_at(count.cell, tokens), tile) for tile in (None, count.best))
    old, new = (evaluator.attempt(trial, "screen", _EDGE_SAMPLES) for trial in trials)
    if not (new and evaluator.attempt(TileTrial(_at(count.cell, tokens), count.best), "recheck")):
        return False
    return bool(old and median(new.samples_us) <= _EDGE_SLACK * median(old.samples_us))


def drop_rejected(evaluator: TileEvaluator, counts: list[Count]) -> None:
    for count in counts:
        if count.best in evaluator.rejected:
            count.best, count.best_us, count.span = None, [], None


def require_right_defaults(evaluator: TileEvaluator, layer: TunedLayer) -> None:
    """Raise if one of the engine's own tiles was found to be wrong.

    A file repeats the engine's own choices, and the search may have met one of them too.
    """
    for span in layer.schedule.spans:
        up, down = span.choice.up, span.choice.down or {}  # This may be only a part of a tile.
        for entry in (up, up | down):
            if (found := evaluator.rejected.get(Tile.of(entry))) and found.status == "wrong":
                raise NarrowbenchError(
                    f"nothing is written, since the engine's own tile for {span.first} to "
                    f"{span.last} tokens, {found.tile}, is wrong at M = {found.tokens}: "
                    f"{found.reason}"
                )


def prove(evaluator: TileEvaluator, layers: list[TunedLayer], files: dict[str, str]) -> None:
    """Check that the engine loads the files, and launches their tiles.

    A fresh process gets the files and the variable, and nothing is forced on it.
    """
    evaluator.workers.renew()
    evaluator.workers.ask(LoadFiles(files))
    for layer in layers:
        wanted = layer.schedule
        if evaluator.describe(layer.counts[0].cell).schedule != wanted:
            raise _not_loaded(f"the engine's choices are not those of {wanted.up_path}")
        for count in (count for count in layer.counts if count.span):
            outcome = evaluator.attempt(TileTrial(count.cell, None), "screen")
            if not outcome or set(outcome.launched) != {count.best}:
                raise _not_loaded(f"the engine does not launch {count.best} at M = {count.tokens}")


def _not_loaded(cause: str) -> NarrowbenchError:
    return NarrowbenchError(f"no tile file is written, since it would not take effect: {cause}")


def _at(cell: Cell, tokens: int) -> Cell:
    return replace(cell, case=cell.case | {"m": tokens})
