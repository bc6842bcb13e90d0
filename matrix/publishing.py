"""`python -m matrix.publishing`: derive the published reports and the evidence from the results."""

import shutil
from dataclasses import replace
from pathlib import Path

from matrix import paths
from matrix.config import load_matrix
from matrix.evidence import published_proofs, read_evidence, write_evidence
from matrix.reporting import open_report
from reports.compare import as_reproduction, compare, render
from reports.compare.sides import open_side
from reports.plots import FOLDER
from reports.render import write_reports

PUBLISHED = paths.ROOT / "reports/published"
# The other formats would double the size of the repository. `narrowbench report` makes them.
_FORMATS = ["md", "csv"]
_WITH_A_PAGE = ["h100/llama-8b"]
_VIEWS = {"across-gpus": ["h100", "h200"]}
REPRODUCTION = PUBLISHED / "h200/reproduction.md"


def publications() -> dict[Path, tuple[list[Path], list[str]]]:
    """For each report's folder, its results and its formats."""
    runs = sorted(file.parent for file in PUBLISHED.rglob("run.jsonl"))
    pages = [PUBLISHED / name for name in _WITH_A_PAGE]
    return {run: ([run], _FORMATS + ["html"] * (run in pages)) for run in runs} | {
        PUBLISHED / name: ([PUBLISHED / run for run in sources], ["md"])
        for name, sources in _VIEWS.items()
    }


def reproduction() -> str:
    """What `narrowbench reproduce --format md` wrote when it repeated the H100's run."""
    old, new = (open_side(str(PUBLISHED / name)) for name in ("h100", "h200"))
    comparison = compare(old, new, threshold=0.05)
    return render.as_markdown(comparison, as_reproduction(comparison))


def main() -> None:
    for folder, (sources, formats) in publications().items():
        report = open_report(sources, [])
        shutil.rmtree(folder / FOLDER, ignore_errors=True)
        for old in folder.glob("report.*"):
            old.unlink()
        write_reports(report, formats, folder)
    REPRODUCTION.write_text(reproduction(), encoding="utf-8")
    proven = published_proofs(PUBLISHED)
    for env in load_matrix().environments():
        known = read_evidence(env)
        write_evidence(env, replace(known, run_on_hardware=proven.get(known.lock_digest, {})))


if __name__ == "__main__":
    main()
