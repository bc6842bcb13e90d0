"""`--resume`: go on with the run that a folder holds, if it is the same run."""

import json
import statistics
from collections.abc import Hashable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.results import Measurement, Run
from narrowbench.harness.records.tiles import TunedTiles
from narrowbench.matrix.base.errors import UsageError
from narrowbench.reports.results.files import RUN_FILE, forms, matching, open_bytes, plain_name
from narrowbench.reports.results.load import load_results
from narrowbench.reports.results.writing import write_whole


def reopen(folder: Path, wanted: Run, own_files: str) -> tuple[Run, dict[Hashable, float | None]]:
    """Give the stored run and its finished cells' times, and make the files fit to append to."""
    results = load_results([folder])
    if len(results.runs) > 1:
        raise UsageError(f"cannot resume {folder}: it holds {len(results.runs)} runs")
    (stored,) = (_extended_to(wanted, run) for run in results.runs.values())
    if differences := list(_differences(stored, wanted)):
        is_other_harness = stored.harness_digest != wanted.harness_digest
        where = ", in the version of narrowbench that began it" * is_other_harness
        raise UsageError(
            f"cannot resume {folder}: {'; '.join(differences)}. Repeat the first command with "
            f"--resume{where}, or start a new folder"
        )
    for name in {plain_name(file) for file in matching(folder, own_files)} - {RUN_FILE}:
        _mend(folder / name)
    # A row with no process was never tried: the run stopped, or its environment did not start.
    tried = (row for row in results.measurements if row.process is not None)
    return stored, {row.key: time_of(row) for row in tried}


def extend(folder: Path, wanted: Run) -> None:
    """Extend the stored run, if the command only adds rounds to it, or tiles to try."""
    stored, *others = load_results([folder]).runs.values()
    if not others and (longer := _extended_to(wanted, stored)) is not stored:
        write_whole(folder / RUN_FILE, f"{jsonl.encode(longer)}\n".encode())
        for packed in forms(RUN_FILE)[1:]:
            (folder / packed).unlink(missing_ok=True)


def _extended_to(wanted: Run, stored: Run) -> Run:
    asked = wanted.question
    if asked and asked.tiles and stored.question == replace(asked, tiles=None):
        with_tiles = replace(stored, question=asked)
        return stored if any(_differences(with_tiles, wanted)) else with_tiles
    longer = replace(stored, plan=wanted.plan, max_rounds=wanted.max_rounds)
    rounds = stored.plan[-1].round
    only_adds = stored.plan == [cell for cell in wanted.plan if cell.round <= rounds] != wanted.plan
    keeps_extras = (wanted.max_rounds or 0) >= (stored.max_rounds or 0)
    return (
        longer if only_adds and keeps_extras and not any(_differences(longer, wanted)) else stored
    )


def time_of(row: Measurement) -> float | None:
    return statistics.median(row.samples_us) if row.status == "ok" else None


def _mend(file: Path) -> None:
    """Drop a cut-off last line, and the rows that will now be tried. Unpack a packed file."""
    packed, parts = [file.with_name(name) for name in forms(file.name)[1:]], {}
    for form in filter(Path.exists, (*packed, file)):
        with open_bytes(form) as stream:
            parts[form] = stream.read()
        if b"\0" in parts[form][:4]:
            raise UsageError(f"cannot add to {form}: save it as UTF-8 again")
    lines = dict.fromkeys(line for data in parts.values() for line in data.splitlines())
    kept = b"".join(line + b"\n" for line in lines if _stands(line))
    if kept != parts.get(file):
        write_whole(file, kept)
    for form in packed:
        form.unlink(missing_ok=True)


def _stands(line: bytes) -> bool:
    try:
        record = json.loads(line)
    except ValueError:
        return False
    return record.get("kind") != "measurement" or record.get("process") is not None


def _differences(stored: Run, wanted: Run) -> Iterator[str]:
    # A cluster's login node does not know the GPU. The jobs do.
    is_known = wanted.gpu or wanted.device == "cpu"
    if stored.device != wanted.device or (is_known and stored.gpu != wanted.gpu):
        here = wanted.gpu or f"--device {wanted.device}"
        yield f"its GPU model is {stored.gpu or 'none'}, and this is {here}"
        return
    if (rounds := stored.plan[-1].round) > wanted.plan[-1].round:
        yield f"it has --rounds {rounds}"
    elif stored.plan != wanted.plan:
        yield f"its plan differs ({_first_difference(stored.plan, wanted.plan)})"
    elif (cap := stored.max_rounds or stored.plan[-1].round) != wanted.max_rounds:
        yield f"it has --max-rounds {cap}"
    elif (tiles := _tiles_of(stored)) and tiles != _tiles_of(wanted):
        yield "it has other --tiles"
    elif stored.question != wanted.question:
        yield "it was asked about another model, or with other options"
    locks = {env.name: env.lock_digest for env in wanted.environments}
    for env in stored.environments:
        if locks.get(env.name, env.lock_digest) != env.lock_digest:
            yield f"the lock of {env.name} differs"
    for name, value in asdict(stored.method).items():
        if value != getattr(wanted.method, name):
            yield f"it has --{name} {value}"
    if stored.lift_gates != wanted.lift_gates:
        yield "--lift-gates differs"
    if changed := dict(stored.user_files.items() ^ wanted.user_files.items()):
        yield f"your own files differ ({', '.join(sorted(changed))})"
    if stored.harness_digest != wanted.harness_digest:
        yield f"another harness measured it (commit {stored.narrowbench_commit or 'unknown'})"


def _tiles_of(run: Run) -> TunedTiles | None:
    return run.question.tiles if run.question else None


def _first_difference(stored: list[Cell], wanted: list[Cell]) -> str:
    for side, cells, others in (("the folder", stored, wanted), ("this command", wanted, stored)):
        keys = {cell.key for cell in others}
        if cell := next((cell for cell in cells if cell.key not in keys), None):
            name = f"{cell.impl} {cell.parts.label} in {cell.env}, round {cell.round}"
            return f"only {side} has {name}"
    return "the cells are in another order"
