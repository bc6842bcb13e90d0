"""`nox -s publish`: pack the published results, and derive their reports and the evidence."""

import gzip
import shutil
from dataclasses import replace
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.catalog.evidence import published_proofs, read_evidence, write_evidence
from narrowbench.matrix.catalog.vendors import load_matrix
from narrowbench.matrix.commands.advice_files import advice_files
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.compare import as_reproduction, compare
from narrowbench.reports.compare.sides import open_side
from narrowbench.reports.output.comparison import as_markdown
from narrowbench.reports.output.markdown import PAGES
from narrowbench.reports.output.render import rendered_files
from narrowbench.reports.plots import FOLDER
from narrowbench.reports.results.files import GZIP, run_folders

PUBLISHED = paths.ROOT / "reports/published"
# With the source and the locks, this keeps a checkout under 15 MB.
MOST_BYTES = 9_000_000
_VIEWS = {"across-gpus": ["h100", "h200"]}
REPRODUCTION = PUBLISHED / "h200/reproduction.md"


def publications() -> dict[Path, list[Path]]:
    """For each report's folder, its results."""
    views = {PUBLISHED / name: [PUBLISHED / run for run in runs] for name, runs in _VIEWS.items()}
    return {run: [run] for run in run_folders(PUBLISHED)} | views


def published_files(sources: list[Path]) -> dict[str, str]:
    """A view of several runs has no plots, since each run's own report has the same ones."""
    is_one_run = len(sources) == 1
    files = dict(rendered_files(open_report(sources, []), ["md"], links_plots=is_one_run))
    return files | (advice_files(sources[0]) if is_one_run else {})


def reproduction() -> str:
    """What `narrowbench reproduce --format md` wrote when it repeated the H100's run."""
    old, new = (open_side(str(PUBLISHED / name)) for name in ("h100", "h200"))
    comparison = compare(old, new, threshold=0.05)
    return as_markdown(comparison, as_reproduction(comparison))


def pack(folder: Path) -> None:
    """Gzip a run's large files. With no time stamp, the same file packs to the same bytes."""
    for file in (*folder.glob("*.jsonl"), *folder.glob("locks/*.txt")):
        if (packed := file.with_name(file.name + GZIP)).exists():
            raise NarrowbenchError(f"both {file} and {packed.name} exist; remove the older run")
        packed.write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        file.unlink()


def published_bytes() -> int:
    return sum(file.stat().st_size for file in PUBLISHED.rglob("*") if file.is_file())


def publish() -> None:
    for folder, sources in publications().items():
        files = published_files(sources)
        pack(folder)
        for made in (FOLDER, PAGES):
            shutil.rmtree(folder / made, ignore_errors=True)
        for old in folder.glob("report.*"):
            old.unlink()
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    REPRODUCTION.write_text(reproduction(), encoding="utf-8")
    proven = published_proofs(PUBLISHED)
    for env in load_matrix().environments():
        known = read_evidence(env)
        write_evidence(env, replace(known, run_on_hardware=proven.get(known.lock_digest, {})))
    if (size := published_bytes()) > MOST_BYTES:
        raise NarrowbenchError(
            f"the published results take {size / 1e6:.1f} MB, and the limit is "
            f"{MOST_BYTES / 1e6:g}; remove the runs that the new one replaces"
        )
