"""A suite in two tables: each kernel's time on each case, and its error."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from narrowbench.harness.records.cases import fields_text
from narrowbench.harness.records.text import counted
from narrowbench.reports.analysis.collate import Row, records
from narrowbench.reports.analysis.sections import SETTING, Section
from narrowbench.reports.tables import caveats, figures
from narrowbench.reports.tables.table import Table

FASTEST = "★"
_MOST_ROWS, _MOST_KERNELS = 150, 24
_USUAL = 2 / 3  # A field's value that more of a suite's tables have is said once.
_OFF = (0, "no")  # A feature that is off needs no saying.
_Field = tuple[str, int | str]


def suite_tables(sections: list[Section]) -> list["SuiteTables"]:
    """Group the sections by suite, GPU and method. A suite with nothing to show is left out."""
    groups: dict[tuple[str, ...], list[Section]] = {}
    for section in sections:
        groups.setdefault(tuple(section.first[x] for x in ("suite", *SETTING)), []).append(section)
    differs = [len({key[at] for key in groups}) > 1 for at in range(1, len(SETTING) + 1)]
    found = []
    for (suite, *setting), own in groups.items():
        title = ", ".join(
            [suite, *(x for x, is_said in zip(setting, differs, strict=True) if is_said)]
        )
        # Emulations and our own kernels are shown only where no library's kernel ran.
        grids = _grids(own, ranked=True) or _grids(own, ranked=False)
        found += [SuiteTables(title, grids)] if grids else []
    return found


@dataclass(frozen=True)
class _Grid:
    """A section, with the columns of the kernels that it shows."""

    section: Section
    names: list[str]

    @cached_property
    def cells(self) -> dict[tuple[str, str], Row]:
        columns = ["line", "column", "status", "time_us", "caveats", "sizes", "shape", "mode"]
        columns += ["tuned", "host_bound"]
        shown = self.section.cells[self.section.cells["column"].isin(self.names)]
        return {(row["line"], row["column"]): row for row in records(shown[columns])}

    def text(self, line: str, name: str) -> str:
        row = self.cells.get((line, name))
        if row is None or row["status"] == "unsupported":
            return figures.ABSENT
        if row["status"] != "ok":
            return str(row["status"])
        is_fastest = name in self.section.leaders.get(line, ()) and self.section.rankings[line][1:]
        return _marked_time(row, is_fastest=bool(is_fastest))


def _marked_time(row: Row, *, is_fastest: bool = False) -> str:
    marks = FASTEST * is_fastest + caveats.mark(row) + figures.UNTUNED * (row["tuned"] is False)
    return figures.figure(row["time_us"]) + marks + figures.HOST_BOUND * bool(row["host_bound"])


def _grids(sections: list[Section], *, ranked: bool) -> list[_Grid]:
    grids = []
    for section in sections:
        tried = set(section.cells["column"][section.cells["status"] != "unsupported"])
        names = [x for x in (section.choices if ranked else section.contenders) if x in tried]
        grids += [_Grid(section, names)] if names else []
    return grids


@dataclass(frozen=True)
class SuiteTables:
    title: str
    grids: list[_Grid]

    def answer(self) -> str:
        """Say which kernels are most often the fastest."""
        sentences = []
        for op in dict.fromkeys(grid.section.first["op"] for grid in self.grids):
            contested = [
                names
                for section in (g.section for g in self.grids if g.section.first["op"] == op)
                for line, names in section.leaders.items()
                if section.rankings[line][1:]
            ]
            wins = Counter(name for names in contested for name in names).most_common(3)
            if wins:
                (name, count), *others = wins
                rest = "".join(f", {other} in {times}" for other, times in others)
                cases = counted(len(contested), f"{op} case")
                sentences.append(f"{name} is fastest or tied in {count} of {cases}{rest}.")
        return " ".join(sentences)

    def comparison(self) -> Table:
        rows, beside = self._row_grids, self._beside
        names = _names(rows)
        axes = list(dict.fromkeys(axis for grid in rows for axis in grid.section.operation.axes))
        yardstick = next(filter(None, (grid.section.yardstick for grid in rows)), None)
        extra = list(
            dict.fromkeys((n, grid.section.first["op"]) for grid in beside for n in grid.names)
        )
        cases = [(grid, line) for grid in rows for line in grid.section.lines]
        lines = []
        for grid, line in cases[:_MOST_ROWS]:
            if first := next(filter(None, (grid.cells.get((line, n)) for n in grid.names)), None):
                sizes = [figures.text(first["sizes"].get(axis)) for axis in axes]
                times = [grid.text(line, name) for name in names]
                times += [self._other_work(grid, line, name, op) for name, op in extra]
                scale = _against_yardstick(grid.section, line) if yardstick else []
                lines.append([self._variant(grid, rows, first), *sizes, *times, *scale])
        headers = ["Variant", *(axis.upper() if len(axis) == 1 else axis for axis in axes), *names]
        headers += [f"{name} ({op})" for name, op in extra]
        headers += [yardstick.name, f"Best vs {yardstick.name}"] if yardstick else []
        caption = list(dict.fromkeys(_what_is_timed(g.section) for g in rows if g.section.is_main))
        if usual := fields_text(self._usual_fields):
            caption.append(f"Unless a row says otherwise, {' '.join(usual)}.")
        if yardstick:
            caption.append(_yardstick_note(yardstick.name, [grid.section for grid in rows]))
        caption += [
            f"The {g.section.first['op']} columns have their own {FASTEST}, since they time other "
            f"work: {g.section.operation.title}."
            + " They do not count as the best."
            * bool(yardstick)
            for g in beside[:1]
        ]
        if not any(grid.section.leaders or grid.section.wrong for grid in rows):
            caption.append("No library's kernel ran, so these are not ranked.")
        if len(cases) > _MOST_ROWS or len(names) == _MOST_KERNELS:
            caption.append("The table is cut short, and the CSV has the rest.")
        return _table(f"{self.title}: time in µs", headers, lines, 1 + len(axes), " ".join(caption))

    def accuracy(self) -> Table:
        names = _names(self.grids)
        lines = []
        for grid in self.grids:
            shown = grid.section.cells[grid.section.cells["column"].isin(grid.names)]
            for mode, cells in shown.groupby(shown["mode"].astype("string").fillna(""), sort=False):
                worst = cells[cells["status"] == "ok"].groupby("column")["kernel_error"].max()
                texts = {name: _percent(error) for name, error in worst.items()}
                texts |= dict.fromkeys(cells["column"][cells["status"] == "wrong"], "wrong")
                variant = f"{self._variant(grid, self.grids)} {mode}".strip()
                errors = (texts.get(name, figures.ABSENT) for name in names)
                lines += [[variant, _percent(cells["format_error"].max()), *errors]] * bool(texts)
        notes = dict.fromkeys(grid.section.operation.error_note for grid in self.grids)
        headers, caption = ["Variant", "Quantising", *names], " ".join(filter(None, notes))
        return _table(f"{self.title}: error in %", headers, lines, 1, caption)

    @cached_property
    def _beside(self) -> list[_Grid]:
        """Give the grids of other work that share the main rows.

        They have the same shapes, and their kernels have other names.
        """
        main = [grid for grid in self.grids if grid.section.is_main]
        taken = {name for grid in main for name in grid.names}
        return [
            grid
            for grid in self.grids
            if not grid.section.is_main and not taken & {*grid.names}
            if any(_shares_rows(grid, own) for own in main)
        ]

    @cached_property
    def _row_grids(self) -> list[_Grid]:
        return [grid for grid in self.grids if not any(grid is other for other in self._beside)]

    def _other_work(self, main: _Grid, line: str, name: str, op: str) -> str:
        own = (g for g in self._beside if g.section.first["op"] == op and _shares_rows(g, main))
        return next((grid.text(line, name) for grid in own), figures.ABSENT)

    @cached_property
    def _usual_fields(self) -> list[_Field]:
        every = [pair for grid in self.grids for pair in self._fields(grid)]
        names = Counter(name for name, _ in every)
        # A row without such a feature does not say so, and would seem to have the usual value.
        choices = (pair for grid in self.grids for pair in grid.section.operation.fields.items())
        features = {name for name, values in choices if values[0] in _OFF}
        return [
            (name, value)
            for (name, value), count in Counter(every).items()
            if count > _USUAL * names[name] and (name not in features or count == len(self.grids))
        ]

    def _fields(self, grid: _Grid) -> list[_Field]:
        """Give its fields, with the default of an optional one that another grid names."""
        own, operation = dict(grid.section.first["fields"]), grid.section.operation
        named = {name for other in self.grids for name, _ in other.section.first["fields"]}
        for name, needed in operation.optional.items():
            default = operation.fields[name][0]
            if name in named and needed.items() <= own.items() and default not in _OFF:
                own.setdefault(name, default)
        return sorted(own.items())

    def _variant(self, grid: _Grid, among: list[_Grid], row: Row | None = None) -> str:
        """Name what sets a row apart from the table's others, beside its sizes."""
        first = grid.section.first
        words = [] if all(g.section.is_main for g in among) else [first["op"]]
        for name, value in (pair for pair in self._fields(grid) if pair not in self._usual_fields):
            words.append(value if name == "format" else f"{name}={value}")
        # After its sizes, a line's label has any mode, tensor or inputs.
        return " ".join([*words, *(row["line"].split(" ")[1:] if row else [])])


def _names(grids: list[_Grid]) -> list[str]:
    return sorted({name for grid in grids for name in grid.names})[:_MOST_KERNELS]


def _shares_rows(other: _Grid, main: _Grid) -> bool:
    fields, lines = main.section.first["fields"], main.section.lines
    return {*other.section.first["fields"]} <= {*fields} and {*other.section.lines} <= {*lines}


def _what_is_timed(section: Section) -> str:
    return f"{section.operation.title}. {section.operation.axes_note}".strip()


def _yardstick_note(name: str, sections: list[Section]) -> str:
    impls = sorted({s.impls[x] for s in sections if s.yardstick for x in s.yardstick.columns})
    return f"{name} is {'the faster of ' * (len(impls) > 1)}{' and '.join(impls)}, unquantised."


def _against_yardstick(section: Section, line: str) -> list[str]:
    rows = section.latest[line]
    scale = rows.get(section.yardstick.column) if section.yardstick else None
    best = next((rows[name] for name in section.rankings[line]), None)
    speedup = scale["time_us"] / best["time_us"] if scale and best else None
    return [_marked_time(scale) if scale else figures.ABSENT, figures.ratio(speedup)]


def _percent(error: float | None) -> str:
    return figures.error(None if error is None else 100 * error)


def _table(title: str, headers: list[str], rows: list[list[str]], keys: int, caption: str) -> Table:
    """Make a table, without its first column if that is empty."""
    skip = 0 if any(row[0] for row in rows) else 1
    headers, rows = headers[skip:], [row[skip:] for row in rows]
    return Table(title, headers, rows, range(1 - skip, len(headers)), caption, keys=keys - skip)
