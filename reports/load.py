"""Read results folders."""

import json
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from harness.records import sketch
from harness.records.results import FORMAT_VERSION, Measurement, Process, Record, Run
from reports.errors import ReportError
from reports.schema import RECORD

NOT_REACHED = "no result: the run stopped before this cell"


@dataclass(frozen=True)
class Results:
    runs: dict[str, Run]
    processes: list[Process]
    measurements: list[Measurement]  # One for each planned cell, in the plans' order.
    warnings: list[str]


def load_results(folders: list[Path]) -> Results:
    records: dict[Hashable, Record] = {}
    places: dict[Hashable, str] = {}
    warnings: list[str] = []
    for folder in folders:
        for file in _files(folder):
            for place, record in _read(file, warnings):
                # A folder that is given twice, or copied, adds nothing.
                key = _identity(record)
                if records.setdefault(key, record) != record:
                    raise ReportError(f"{place} contradicts {places[key]}: one cell, two results")
                places.setdefault(key, place)

    found = [record for record in records.values() if isinstance(record, Run)]
    runs = {run.run: run for run in sorted(found, key=lambda run: (run.started, run.run))}
    for key, record in records.items():
        if record.run not in runs:
            raise ReportError(f"{places[key]} belongs to a run whose run.jsonl is missing")
    if not runs:
        raise ReportError(f"{', '.join(map(str, folders))}: the results files hold no run")
    rows = {key: record for key, record in records.items() if isinstance(record, Measurement)}
    measurements = [
        rows.pop((run.run, cell.key))
        if (run.run, cell.key) in rows
        else replace(Measurement.pending(cell, run.method, run.run), reason=NOT_REACHED)
        for run in runs.values()
        for cell in run.plan
    ]
    if rows:
        raise ReportError(f"{places[next(iter(rows))]} is not in its run's plan")
    processes = [record for record in records.values() if isinstance(record, Process)]
    processes.sort(key=lambda process: list(runs).index(process.run))
    return Results(runs, processes, measurements, warnings)


def _identity(record: Record) -> Hashable:
    if isinstance(record, Measurement):
        return record.run, record.key
    return record.run, record.process if isinstance(record, Process) else None


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        problem = "is a file; give its folder" if folder.exists() else "does not exist"
        raise ReportError(f"{folder} {problem}")
    # macOS leaves "._name" files in archives.
    files = sorted(file for file in folder.glob("*.jsonl") if not file.name.startswith("."))
    if not files:
        inner = sorted(file.parent for file in folder.glob("*/run.jsonl"))
        hint = f"; did you mean {inner[-1]}?" if inner else ""
        raise ReportError(f"{folder} holds no *.jsonl results{hint}")
    return files


def _read(file: Path, warnings: list[str]) -> Iterator[tuple[str, Record]]:
    with file.open("rb") as stream:
        has_utf16_mark = stream.read(2) in (b"\xff\xfe", b"\xfe\xff")
    try:
        with file.open(encoding="utf-16" if has_utf16_mark else "utf-8-sig") as lines:
            for number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                place = f"{file}, line {number}"
                try:
                    fields = json.loads(line, parse_constant=_refuse_constant)
                except (ValueError, RecursionError) as error:
                    if line.endswith("\n") or not isinstance(error, json.JSONDecodeError):
                        raise ReportError(f"{place} is not one JSON record: {error}") from error
                    warnings.append(f"{file.name}, line {number} is cut off and was skipped")
                    continue
                yield place, _validate(fields, place)
    except UnicodeError as error:
        raise ReportError(f"{file} is not UTF-8 text") from error


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not allowed in JSON")


def _validate(fields: Any, place: str) -> Record:
    version = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ReportError(f"{place} is not a narrowbench record: it has no format version")
    if version > FORMAT_VERSION:
        raise ReportError(
            f"{place} has format {version}, but this narrowbench reads up to {FORMAT_VERSION}; "
            "upgrade it"
        )
    try:
        record = RECORD.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "kind"
        raise ReportError(f"{place}: {where}: {first['msg']}") from error
    if isinstance(record, Measurement) and record.status == "ok":
        _require_evidence(record, place)
    return record


def _require_evidence(row: Measurement, place: str) -> None:
    """An `ok` row gets ranked, so it must hold real times and a check on known inputs."""
    if not row.samples_us or not all(0 < sample < math.inf for sample in row.samples_us):
        raise ReportError(f"{place}: an ok row needs samples_us, all above zero")
    for name in ("input_digest", "kernel_error", "flops", "bytes_moved"):
        if getattr(row, name) is None:
            raise ReportError(f"{place}: an ok row needs {name}")
    try:
        if row.residual_sketch is not None:
            sketch.decode(row.residual_sketch)
    except ValueError as error:
        raise ReportError(f"{place}: residual_sketch: {error}") from error
