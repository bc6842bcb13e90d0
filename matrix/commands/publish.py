"""`nox -s publish`: pack the published results, and derive all that is made from them."""

import lzma
import os
import shutil
from dataclasses import replace
from pathlib import Path

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import NarrowbenchError
from narrowbench.matrix.catalog.environments.evidence import (
    proofs_in,
    read_evidence,
    write_evidence,
)
from narrowbench.matrix.catalog.environments.locks import Lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.commands.advise.files import advice_files
from narrowbench.matrix.commands.estimate import calibrations
from narrowbench.matrix.commands.estimate.fitting import as_text, calibrations_of
from narrowbench.matrix.commands.report import open_report
from narrowbench.reports.output.formats import PAGES
from narrowbench.reports.output.render import rendered_files
from narrowbench.reports.plots import FOLDER
from narrowbench.reports.results.files import XZ, matching, open_bytes, plain_name, run_folders
from narrowbench.reports.results.load import load_results
from narrowbench.reports.results.run_sets import SET_FILE

PUBLISHED = paths.ROOT / "reports/published"
# With the source and the locks, this keeps a checkout under 15 MB.
MOST_BYTES = 8_600_000
_SHARED_LOCKS = "shared-locks"


def publications() -> list[Path]:
    """Give the folders that get a report. A run that is whole in a set's report needs none."""
    sets = [file.parent for file in PUBLISHED.rglob(SET_FILE)]
    return sorted({*run_folders(PUBLISHED), *sets} - {run for own in sets for run in _whole(own)})


def _whole(run_set: Path) -> list[Path]:
    shown = load_results([run_set])
    return [
        shown.folders[name]
        for name, run in shown.runs.items()
        if run == load_results([shown.folders[name]]).runs[name]
    ]


def published_files(folder: Path) -> dict[str, str]:
    """Give the texts of a folder's advice, or else of its report.

    Advice stands in for its run's report, which would take more disk space than the run.
    """
    return advice_files(folder) or dict(rendered_files(open_report([folder], []), ["md"]))


def pack(folder: Path) -> None:
    """Compress a folder's records and locks with xz.

    Kernels' long names recur beyond gzip's window, so xz's files are half the size.
    """
    files = (*matching(folder, "*.jsonl"), *matching(folder, "locks/*.txt"))
    for file in (file for file in files if file.suffix != XZ):
        if (packed := file.with_name(plain_name(file) + XZ)).exists():
            raise NarrowbenchError(f"both {file} and {packed.name} exist; remove the older run")
        with open_bytes(file) as stream:
            packed.write_bytes(lzma.compress(stream.read()))
        file.unlink()


def share_locks(published: Path) -> None:
    """Store each lock once, and give each run a link to it. Most runs have the same locks."""
    store, used = published / _SHARED_LOCKS, set()
    store.mkdir(exist_ok=True)
    for lock in (file for run in run_folders(published) for file in run.glob(f"locks/*.txt{XZ}")):
        packed = lock.read_bytes()
        digest = Lock(lzma.decompress(packed).decode()).digest[:12]
        used.add(shared := store / f"{digest}-{lock.name}")
        if not shared.exists():
            shared.write_bytes(packed)
        lock.unlink()
        lock.symlink_to(os.path.relpath(shared, lock.parent))
    for unused in set(store.iterdir()) - used:
        unused.unlink()


def published_bytes() -> int:
    return sum(file.lstat().st_size for file in PUBLISHED.rglob("*") if file.is_file())


def publish() -> None:
    reports = {folder: published_files(folder) for folder in publications()}
    for folder in dict.fromkeys([*run_folders(PUBLISHED), *reports]):
        pack(folder)
        for made in (FOLDER, PAGES):
            shutil.rmtree(folder / made, ignore_errors=True)
        for old in folder.glob("report.*"):
            old.unlink()
        for name, text in reports.get(folder, {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    share_locks(PUBLISHED)
    results = load_results(run_folders(PUBLISHED))
    proven, refuted = proofs_in(results, "ok"), proofs_in(results, "wrong")
    for env in load_matrix().environments():
        known = read_evidence(env)
        ran, wrong = proven.get(known.lock_digest, {}), refuted.get(known.lock_digest, {})
        write_evidence(env, replace(known, run_on_hardware=ran, wrong_on_hardware=wrong))
    calibrations.FILE.write_text(as_text(calibrations_of(results, [])), encoding="utf-8")
    if (size := published_bytes()) > MOST_BYTES:
        raise NarrowbenchError(
            f"the published results take {size / 1e6:.1f} MB, and the limit is "
            f"{MOST_BYTES / 1e6:g}; remove the runs that the new one replaces"
        )
