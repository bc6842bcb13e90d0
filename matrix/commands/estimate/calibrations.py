"""Find the calibration that --on names: a published GPU's, or one fitted to a folder."""

import functools
import math
from pathlib import Path

from pydantic import TypeAdapter

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.gpus import find_gpu_model, words_of
from narrowbench.reports.analysis.estimate.calibration import Calibration

FILE = paths.MATRIX / "calibrations.json"
CALIBRATING_RUN = (
    "narrowbench run vllm --suite fp8-gemm --suite w8a8-gemm --suite int4-gemm --suite moe "
    "--suite attention --impl '*/default' --impl '*/cutlass' --impl '*/ma*' --out mine"
)


class UnmeasuredGpuError(UsageError):
    """--on names a GPU that has no published run. It has the cause, and then what to do."""


@functools.cache
def published() -> list[Calibration]:
    return TypeAdapter(list[Calibration]).validate_json(FILE.read_bytes())


def find_calibration(text: str) -> Calibration:
    """Find it by a GPU's name, or else by a folder's. A folder called h200 is ./h200."""
    folder = Path(text).expanduser()
    is_path = "/" in text or text.startswith((".", "~"))
    try:
        model = None if is_path else find_gpu_model(text)
    except UsageError as unknown:
        if not (text and folder.is_dir()):
            raise UsageError(f"{unknown}. Nor is it a folder of results") from None
        model = None
    by_name = {find_gpu_model(item.gpu).name: item for item in published()}
    known = by_name.get(model.name) if model else None
    variant = [word for word in words_of(text) if word not in _words_for(known)] if known else []
    if known and not variant:
        return known
    if model and not folder.is_dir():
        name = " ".join([model.name, *map(str.upper, variant)])
        raise UnmeasuredGpuError(
            f"there are no times for the {name}, since runs are published only for the SXM cards "
            f"of the {' and the '.join(by_name)}.",
            "To see which kernels it would run: narrowbench run vllm sglang --dry-run --on "
            f"{model.name.lower().replace(' ', '')}. With one at hand, run `{CALIBRATING_RUN}`, "
            "and estimate with --on mine",
        )
    from narrowbench.matrix.commands.estimate.fitting import fit_folder

    return fit_folder(folder, published())


def _words_for(gpu: Calibration) -> set[str]:
    """Give the words that its name may have. A PCIe or NVL card has other memory and clocks."""
    size = f"{math.ceil(gpu.memory_bytes / 2**30)}gb"
    return {*words_of(gpu.gpu), size, "sxm", "sxm5", "hbm3e"}
