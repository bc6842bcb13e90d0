"""Read a folder that `tune` wrote, for `advise --tiles`."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from narrowbench.harness.records.advice_request import AdviceRequest
from narrowbench.harness.records.cases import Case, shape_text
from narrowbench.harness.records.tiles import RECORD_FILE, TunedTiles, is_tile_path
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.base.user_files import parse_json, read_text

_AXES = ("n", "k", "experts", "top_k")


class _Gpu(BaseModel):
    name: str


class _Count(BaseModel):
    case: Case


class _Record(BaseModel):
    env: str
    gpu: _Gpu | None
    variable: str
    files: list[str]
    counts: list[_Count]


def read_tiles(folder: Path, question: AdviceRequest, envs: list[str]) -> TunedTiles:
    """Read the tile files, or refuse them if they are for another engine or other experts."""
    record = _read_record(folder)
    if not record.files:
        raise UsageError(f"--tiles {folder} has no tile file, since tune found none that gains")
    if record.env not in envs:
        raise UsageError(f"--tiles {folder} is for {record.env}, not for {' or '.join(envs)}")
    own = {_experts(layer.case) for layer in question.layers if layer.kind == "moe" and layer.op}
    # One layer in common is enough, since an engine may or may not fuse the shared expert.
    if not own & (tuned := {_experts(count.case) for count in record.counts}):
        raise UsageError(
            f"--tiles {folder} is for experts of {' and '.join(sorted(tuned))}, but "
            f"{question.model} at TP {question.tp_size} has {' and '.join(sorted(own)) or 'none'}"
        )
    paths = {name: folder / name for name in record.files}
    return TunedTiles(
        env=record.env,
        gpu=record.gpu.name if record.gpu else None,
        variable=record.variable,
        files={name: json.dumps(parse_json(read_text(x), x)) for name, x in paths.items()},
    )


def _read_record(folder: Path) -> _Record:
    if not folder.is_dir():
        fault = "is a file; give its folder" if folder.exists() else "does not exist"
        raise UsageError(f"--tiles takes a folder from tune, and {folder} {fault}")
    if not (path := folder / RECORD_FILE).is_file():
        raise UsageError(f"--tiles takes a folder from tune, and {folder} has no {RECORD_FILE}")
    try:
        record = _Record.model_validate(parse_json(read_text(path), path))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "its start"
        raise UsageError(f"{path} is damaged, at {where}. Run tune again.") from error
    if not (record.variable.isidentifier() and all(map(is_tile_path, record.files))):
        raise UsageError(f"{path} is damaged: it names what tune never writes")
    return record


def _experts(case: Case) -> str:
    return f"{shape_text({axis: case.get(axis, 0) for axis in _AXES})} in {case.get('format')}"
