"""Find the calibration that --on names: a published GPU's, or one fitted to a folder."""

import functools
from pathlib import Path

from pydantic import TypeAdapter

from narrowbench.matrix.base import paths
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.gpus import find_gpu_model
from narrowbench.reports.analysis.estimate.calibration import Calibration

FILE = paths.MATRIX / "calibrations.json"
CALIBRATING_RUN = (
    "narrowbench run vllm --suite fp8-gemm --suite w8a8-gemm --suite int4-gemm --suite moe "
    "--suite attention --impl '*/default' --impl '*/cutlass' --impl '*/ma*' --out mine"
)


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
    if model and model.name in by_name:
        return by_name[model.name]
    if model and not folder.is_dir():
        raise UsageError(
            f"there is no estimate for the {model.name}, since runs are published only for the "
            f"{' and the '.join(by_name)}. To see which kernels it would run: narrowbench run vllm "
            f"sglang --dry-run --on {model.name.lower().replace(' ', '')}. With one at hand, "
            f"run `{CALIBRATING_RUN}`, and estimate with --on mine"
        )
    from narrowbench.matrix.commands.estimate.fitting import fit_folder

    return fit_folder(folder, published())
