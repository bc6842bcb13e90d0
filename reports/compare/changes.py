"""What differs between the provenance of two sides."""

from dataclasses import asdict, dataclass
from typing import Any

from narrowbench.harness.records.results import PlannedEnvironment, Run
from narrowbench.reports.analysis.collate import records
from narrowbench.reports.compare.sides import Side, pair_environments


@dataclass(frozen=True)
class ProvenanceChange:
    where: str
    what: str
    old: str | None
    new: str | None


def provenance_changes(old: Side, new: Side) -> list[ProvenanceChange]:
    changes = _between("run", _of_run(old.run), _of_run(new.run))
    if old.run.harness_files and new.run.harness_files:
        changes += _between("harness", old.run.harness_files, new.run.harness_files)
    for first, second in pair_environments(old, new):
        where = first.name if first.name == second.name else f"{first.name} to {second.name}"
        facts = _of_environment(old, first), _of_environment(new, second)
        shared = facts[0].keys() & facts[1].keys()
        # An environment that never started has no facts, which is no change in them.
        started = all("runner" in side for side in facts)
        changes += [c for c in _between(where, *facts) if started or c.what in shared]
    return changes


def _between(where: str, old: dict[str, Any], new: dict[str, Any]) -> list[ProvenanceChange]:
    return [
        ProvenanceChange(
            where, what, *(None if v is None else str(v) for v in (old.get(what), new.get(what)))
        )
        for what in old | new
        if old.get(what) != new.get(what)
    ]


def _of_run(run: Run) -> dict[str, Any]:
    return {
        "narrowbench": run.narrowbench_version,
        "commit": run.narrowbench_commit,
        "harness digest": run.harness_digest[:12],
        "GPU": run.gpu or "CPU",
        **asdict(run.method),
    }


def _of_environment(side: Side, env: PlannedEnvironment) -> dict[str, Any]:
    facts: dict[str, Any] = {"lock": env.lock_digest[:12]}
    process = next((item for item in side.results.processes if item.env == env.name), None)
    if process is None:
        return facts
    if gpu := process.gpu:
        facts |= {"card": gpu.card, "driver": gpu.driver, "power limit (W)": gpu.power_limit_w}
    image = process.image_id and process.image_id.removeprefix("sha256:")[:12]
    facts |= {"runner": process.runner, "image": image, "Python": process.python}
    facts |= {"CUDA": process.cuda, "nvcc": process.nvcc, "cuda-compat": process.cuda_compat}
    names = dict.fromkeys([*env.libraries, *process.packages])
    return facts | {f"package {name}": process.packages.get(name) for name in names}


def ceiling_moves(old: Side, new: Side, threshold: float) -> list[str]:
    """Warn of each ceiling whose time changed by more than the threshold.

    No vendor's code runs in a ceiling, so a move there points at the card or at torch.
    """
    if (old.run.gpu, old.run.method) != (new.run.gpu, new.run.method):
        return []
    times = [
        {
            (row["env"], row["op"], row["case"]): row["time_us"]
            for row in records(side.rows[side.rows["role"] == "ceiling"])
            if row["status"] == "ok"
        }
        for side in (old, new)
    ]
    renamed = {first.name: second.name for first, second in pair_environments(old, new)}
    return [
        f"The {op} ceiling's time changed by {later / time - 1:+.0%} in {renamed[env]}: the "
        "device's state, and not the kernels, may explain a change."
        for (env, op, case), time in times[0].items()
        if (later := times[1].get((renamed.get(env), op, case)))
        and max(later / time, time / later) > 1 + threshold
    ]
