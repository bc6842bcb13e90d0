"""Ask Slurm for a GPU of the chosen type, in whichever of sbatch's ways the user has begun to."""

import re

from narrowbench.matrix.base.errors import UsageError

Options = dict[str, str | bool]
# A type may start with a digit, as the MIG slice 1g.10gb does.
_TYPE = r"(?P<type>(?!\d+(?:[:=]|$))[^:=]+)"
_OF_GPUS = re.compile(rf"(?P<name>)(?:{_TYPE}:)?(?P<count>\d+)")
# Shards and MPS are shares of a GPU.
_OF_RESOURCES = re.compile(
    rf"(?P<name>(?:gres[:/])?(?:gpu|shard|mps))(?::{_TYPE})?(?P<count>[:=]\d+)?"
)


def with_a_gpu(chosen: Options, gpu_type: str | None) -> Options:
    """Give the sbatch options with a request for a GPU of this type.

    sbatch refuses two ways of asking for one thing, so `--gres` is the last resort.
    """
    options, is_asked_for = dict(chosen), False
    for name, value in chosen.items():
        if name.startswith("gpus") or name in ("gres", "tres-per-task"):
            form = _OF_GPUS if name.startswith("gpus") else _OF_RESOURCES
            items = [(item, form.fullmatch(item)) for item in str(value).split(",")]
            if form is _OF_GPUS and not all(request for _, request in items):
                raise UsageError(f"--slurm-option {name} needs a value of the form [TYPE:]COUNT")
            is_asked_for |= any(request for _, request in items)
            if gpu_type:
                typed = (_typed(name, found, gpu_type) if found else item for item, found in items)
                options[name] = ",".join(typed)
    if not is_asked_for:
        ours = ":".join(filter(None, ["gpu", gpu_type, "1"]))
        others = chosen.get("gres", "none")
        options["gres"] = ours if others == "none" else f"{others},{ours}"
    return options


def _typed(option: str, request: re.Match[str], gpu_type: str) -> str:
    if request["type"] not in (None, gpu_type):
        raise UsageError(
            f"--slurm-option {option}={request[0]} contradicts --slurm-gpu-type {gpu_type}"
        )
    if request["name"]:
        return f"{request['name']}:{gpu_type}{request['count'] or ':1'}"
    return f"{gpu_type}:{request['count']}"
