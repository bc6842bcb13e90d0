"""Read results folders."""

import io
import json
import math
import operator
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError

from narrowbench.harness.records import sketch
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.reasons import NOT_REACHED
from narrowbench.harness.records.results import (
    FORMAT_VERSION,
    MOST_MEASUREMENTS,
    Activity,
    Measurement,
    Process,
    Record,
    Run,
)
from narrowbench.reports.results.conversion import converted
from narrowbench.reports.results.errors import ReportError
from narrowbench.reports.results.files import (
    RUN_FILE,
    inert,
    is_packed,
    matching,
    open_bytes,
    plain_name,
    require_usual_packing,
)
from narrowbench.reports.results.run_sets import SET_FILE, members, read_set, shown_by
from narrowbench.reports.results.schema import RECORD

# A run's whole plan is one line. The nesting is also what pydantic's own parser allows.
MOST_FILE_BYTES, MOST_LINE_BYTES, MOST_NESTING = 8 << 30, 256 << 20, 200
_MOST_OTHER_LINE_BYTES, _MOST_BLANK_LINES = 32 << 20, 10_000
_SMALL_FILE_BYTES = 8 << 20  # A smaller one is not worth unpacking twice.
_EVIDENCE = ("input_digest", "kernel_error", "flops", "bytes_moved")
_evidence_of = operator.attrgetter(*_EVIDENCE)
_VERSION_FIELD = f'"format":{FORMAT_VERSION},'
_ABRIDGED_FROM = 20_000
_UNNAMED = Activity(name="", start_us=0, end_us=0)


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


Stored = tuple[Place, Record]


@dataclass(frozen=True)
class Results:
    runs: dict[str, Run]
    processes: list[Process]
    measurements: list[Measurement]  # One for each planned cell in order, then the extra rounds.
    warnings: list[str]
    folders: dict[str, Path] = field(default_factory=dict, compare=False)  # By run.

    def narrowed(self, is_kept: Callable[[str, Cell], bool]) -> "Results":
        """Give the results with only the cells that `is_kept` accepts.

        It gets a run's ID and a cell. What has no cell left is dropped.
        """
        rows = [row for row in self.measurements if is_kept(row.run, row)]
        places = {(row.run, row.env) for row in rows}
        runs = {
            name: replace(
                run,
                plan=[cell for cell in run.plan if is_kept(name, cell)],
                environments=[env for env in run.environments if (name, env.name) in places],
            )
            for name, run in self.runs.items()
        }
        return replace(
            self,
            runs={name: run for name, run in runs.items() if run.plan},
            processes=[item for item in self.processes if (item.run, item.env) in places],
            measurements=rows,
        )


def load_results(folders: list[Path], *, may_abridge: bool = False) -> Results:
    """Read and validate results folders.

    If `may_abridge`, the rows of a very large run keep only what its tables need.
    """
    stored: dict[Hashable, Stored] = {}
    warnings: list[str] = []
    sizes: dict[str, int] = {}
    runs_in: dict[Path, list[Run]] = {folder: [] for folder in folders}
    files = [(top, file) for top in folders for own in members(top) for file in _files(own)]
    for folder, file in files:
        for place, record in _read(file, warnings):
            if isinstance(record, Measurement):
                _require_within_limit(len(stored) // 2, place)
                _require_sketch(record.residual_sketch, place)
                # Sorting gives both ends and the median at once.
                samples = sorted(record.samples_us)
                _require_evidence(record, samples, place)
                if may_abridge and sizes.get(record.run, 0) >= _ABRIDGED_FROM:
                    _abridge(record, samples)
            elif isinstance(record, Run):
                runs_in[folder].append(record)
                sizes[record.run] = len(record.plan)
                _require_within_limit(sum(sizes.values()), place)
            # A folder that is given twice, or copied, adds nothing.
            first, known = stored.setdefault(_identity(record), (place, record))
            if known is not record and known != record:
                raise ReportError(f"{place} contradicts {first}: one cell, two results")

    for place, record in stored.values():
        if record.run not in sizes:
            raise ReportError(f"{place} belongs to a run whose run.jsonl is missing")
    homes = {name: stored[name, None][0].file.parent for name in sizes}
    found: list[Any] = [stored.pop((name, None))[1] for name in sizes]
    runs: dict[str, Run] = {r.run: r for r in sorted(found, key=lambda run: (run.started, run.run))}
    measurements = [_take(stored, run, cell) for run in runs.values() for cell in run.plan]
    measurements += _extra_rounds(stored.values(), runs)
    if not measurements:
        raise ReportError(f"{', '.join(map(str, folders))}: the results files hold no run")
    processes = [record for _, record in stored.values() if isinstance(record, Process)]
    processes.sort(key=lambda process: list(runs).index(process.run))
    results = Results(runs, processes, measurements, warnings, homes)
    if not any(map(read_set, folders)):
        return results
    shown = {place for folder, own in runs_in.items() for place in shown_by(folder, own)}
    return results.narrowed(lambda run, cell: (run, cell.env) in shown)


def _take(stored: dict[Hashable, Stored], run: Run, cell: Cell) -> Measurement:
    _, row = stored.pop((run.run, cell.key), (None, None))
    if isinstance(row, Measurement):
        return row
    return Measurement.pending(cell, run.method, run.run).ended("error", NOT_REACHED)


def _extra_rounds(left: Iterable[Stored], runs: dict[str, Run]) -> list[Measurement]:
    """Give the rows that no plan lists: later rounds of its cells, and the servers of advice."""
    if not (rows := {place: row for place, row in left if isinstance(row, Measurement)}):
        return []
    last = {(run.run, cell.key[:-1]): cell.round for run in runs.values() for cell in run.plan}
    for place, row in rows.items():
        run, planned = runs[row.run], last.get((row.run, row.key[:-1]), math.inf)
        is_server = row.is_server and run.question and run.question.files
        if not (is_server or planned < row.round <= (run.max_rounds or 0)):
            raise ReportError(f"{place} is not in its run's plan")
    return sorted(rows.values(), key=lambda row: (row.round, row.run, row.key))


def _require_within_limit(measurements: int, place: Place) -> None:
    if measurements > MOST_MEASUREMENTS:
        raise ReportError(f"{place}: a report holds at most {MOST_MEASUREMENTS} measurements")


def _abridge(row: Measurement, samples: list[float]) -> None:
    """Shrink a row in place, to its median and a count of kernels.

    Samples, kernel names and the sketch are two thirds of a row. The record is still ours.
    """
    row.samples_us[:] = [statistics.median(samples)] if samples else []
    row.kernels[:] = [_UNNAMED] * len(row.kernels)
    object.__setattr__(row, "residual_sketch", None)


def _identity(record: Record) -> Hashable:
    if isinstance(record, Measurement):
        return record.run, record.key
    return record.run, record.process if isinstance(record, Process) else None


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        problem = "is a file; give its folder" if folder.exists() else "does not exist"
        raise ReportError(f"{folder} {problem}")
    files = matching(folder, "*.jsonl")
    if not files:
        inner = [file.parent for file in matching(folder, f"*/{RUN_FILE}")]
        nearest = inner or [file.parent for file in matching(folder, f"*/*/{RUN_FILE}")]
        hint = f"; did you mean {nearest[-1]}?" if nearest else ""
        hint += f" To join its {len(inner)} runs, list them in {SET_FILE}." * (len(inner) > 1)
        raise ReportError(f"{folder} holds no *.jsonl results{hint}")
    for file in files:
        if not file.is_file() or file.stat().st_size > MOST_FILE_BYTES:
            raise _too_large(file)
    # The plan goes first, so that one past the limit is refused at once.
    return sorted(files, key=lambda file: plain_name(file) != RUN_FILE)


def _too_large(file: Path) -> ReportError:
    return ReportError(f"{file} is not a file of at most {MOST_FILE_BYTES >> 30} GiB")


def _read(file: Path, warnings: list[str]) -> Iterator[Stored]:
    is_unchecked = is_packed(file)
    # Only a plan is a long line, and parsing one takes many times its size.
    is_plan = plain_name(file) == RUN_FILE
    longest = MOST_LINE_BYTES if is_plan and not is_packed(file) else _MOST_OTHER_LINE_BYTES
    with open_bytes(file) as stream:
        encoding, size, blanks = json.detect_encoding(stream.read(4)), 0, 0
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding)
        try:
            for number, stored in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
                place = Place(file, number)
                if (size := size + len(stored)) > MOST_FILE_BYTES:
                    raise _too_large(file)
                if is_unchecked and size > _SMALL_FILE_BYTES:
                    require_usual_packing(file)
                    is_unchecked = False
                if len(stored) > longest:
                    raise ReportError(f"{place} is longer than {longest >> 20} MiB")
                line = inert(stored)
                if record := _current_record(line) or _any_record(line, place, warnings):
                    yield place, converted(record) if isinstance(record, Measurement) else record
                elif (blanks := blanks + 1) > _MOST_BLANK_LINES + number // 2:
                    raise ReportError(f"{file} is mostly blank lines")
        except UnicodeError as error:
            raise ReportError(f"{file} is not UTF-8 text") from error


def _current_record(line: str) -> Record | None:
    """Parse a sound line of the current format quickly, or give None.

    A line with NaN or no format version gets None, since the quick parser would take it.
    """
    if _VERSION_FIELD not in line or _holds_value(line, "NaN") or _holds_value(line, "Infinity"):
        return None
    try:
        record = RECORD.validate_json(line)
    except ValidationError:
        return None
    return record if record.format == FORMAT_VERSION else None


def _holds_value(line: str, word: str) -> bool:
    """Tell whether a word stands in a line where a JSON value would.

    Reasons and sketches often hold these letters, but seldom in such a place.
    """
    return word in line and any(
        before.removesuffix("-").rstrip().endswith((":", ",", "["))
        for before in line.split(word)[:-1]
    )


def _any_record(line: str, place: Place, warnings: list[str]) -> Record | None:
    """Parse any line. Give None if it is blank or cut off, and name any other fault's cause."""
    if not line.strip():
        return None
    try:
        fields = json.loads(line, parse_constant=_refuse_constant)
        _require_shallow(fields, MOST_NESTING)
    except (ValueError, RecursionError) as error:
        if line.endswith("\n") or not isinstance(error, json.JSONDecodeError):
            raise ReportError(f"{place} is not one JSON record: {error}") from error
        warnings.append(f"{place.file.name}, line {place.line} is cut off and was skipped")
        return None
    return _validate(fields, place)


def _require_shallow(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"it nests deeper than {MOST_NESTING} levels")
        for item in value.values() if isinstance(value, dict) else value:
            _require_shallow(item, levels - 1)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not allowed in JSON")


def _validate(fields: Any, place: Place) -> Record:
    version = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ReportError(f"{place} is not a narrowbench record: it has no format version")
    if version > FORMAT_VERSION:
        raise ReportError(
            f"{place} has format {version}, but this narrowbench reads up to {FORMAT_VERSION}; "
            "upgrade it"
        )
    try:
        return RECORD.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"]) or "kind"
        raise ReportError(f"{place}: {where}: {first['msg']}") from error


def _require_evidence(row: Measurement, samples: list[float], place: Place) -> None:
    """Raise if an `ok` row lacks real times or a check on known inputs, since it gets ranked."""
    if row.status != "ok":
        return
    if not samples or not (samples[0] > 0 and samples[-1] < math.inf):
        raise ReportError(f"{place}: an ok row needs samples_us, all above zero")
    if not row.is_server and None in (evidence := _evidence_of(row)):
        raise ReportError(f"{place}: an ok row needs {_EVIDENCE[evidence.index(None)]}")


def _require_sketch(text: str | None, place: Place) -> None:
    try:
        if text is not None:
            sketch.packed_bytes(text)
    except ValueError as error:
        raise ReportError(f"{place}: residual_sketch: {error}") from error
