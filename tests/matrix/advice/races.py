"""Store the run that `advise` would make, if the GPU gave the times that a test chooses."""

import json
from dataclasses import replace

from narrowbench.harness.records import jsonl
from narrowbench.harness.records.results import METHODS, Activity, Gpu, Measurement, Process
from narrowbench.harness.records.tiles import write_tile_files
from narrowbench.matrix.base.source import Harness
from narrowbench.matrix.commands.advise.files import advice_files
from narrowbench.matrix.planning.advice import Effort, plan_advice
from narrowbench.matrix.planning.selection import Selection

QWEN = "Qwen/Qwen3-30B-A3B-FP8"
H100 = Gpu(name="Test GPU", capability="9.0", card="0", memory_bytes=79 << 30)
# What a round's time is multiplied by.
STEADY = (1, 1.002, 0.998, 1.001, 0.999, 1)


def plan(model=QWEN, envs=("vllm",), *, with_slow=False, servers=None, **selection):
    """`servers` has further fields of the effort. Without it, only lone layers are measured."""
    fields = {"with_servers": False} if servers is None else servers
    effort = Effort(rounds=3, with_slow=with_slow, **fields)
    chosen = Selection(models=[str(model)], **selection)
    return plan_advice(list(envs), chosen, METHODS["cuda"], effort, None)


def taking(time_us, rounds=STEADY, **changes):
    """`time_us` may be by the number of tokens."""

    def outcome(cell):
        time = time_us[cell.case["m"]] if isinstance(time_us, dict) else time_us
        return {"samples_us": [time * rounds[cell.round - 1]], **changes}

    return outcome


def row_of(cell, run, outcomes):
    """A default takes 100 µs, and a rival that `outcomes` does not name takes 200."""
    is_default = cell.impl.endswith("/default")
    usual = taking(1 if cell.role == "ceiling" else 100 if is_default else 200)
    outcome = outcomes.get((cell.op, cell.impl), outcomes.get(cell.impl, usual))
    fields = {
        "status": "ok",
        "process": "worker",
        "input_digest": cell.parts.label,
        "flops": 1000,
        "bytes_moved": 1000,
        "kernel_error": 0.04,
        "host_us": 1,
        "kernels": [Activity(name=f"{cell.op} of {cell.impl}", start_us=0, end_us=1)],
    }
    return replace(Measurement.pending(cell, run.method, run.run), **fields | outcome(cell))


def race(folder, outcomes, order=None, *, gpu=H100, most_rows=None, harness=None, server=None):
    """`server` gives the fields of a server's row, from its cell."""
    order = order or plan()
    run = order.describe(gpu.name, harness or Harness("0" * 64, {}))
    folder.mkdir(exist_ok=True)
    jsonl.append(folder / "run.jsonl", run, durable=False)
    records = [
        Process(
            run=run.run,
            process="worker",
            env=order.envs[0].name,
            runner="venv",
            image_id=None,
            lock_digest="0",
            gpu=gpu,
            python="3.12",
            cuda=None,
            nvcc=None,
            packages={},
            lock_differences=[],
        )
    ]
    cells = order.plan
    while cells:
        records += [
            replace(Measurement.pending(x, run.method, run.run), process="worker", **server(x))
            if x.is_server
            else row_of(x, run, outcomes)
            for x in cells
        ]
        lines = [jsonl.encode(record) + "\n" for record in records[:most_rows]]
        (folder / "rows.jsonl").write_text("".join(lines))
        is_whole = len(lines) == len(records)
        cells = order.round_policy.next_cells(order.plan, {}, folder) if is_whole else []
    return Advised(folder)


class Advised:
    def __init__(self, folder):
        files = advice_files(folder)
        self.folder, self.json = folder, json.loads(files["advice.json"])
        self.text = files["advice.md"].replace("\\", "")
        self.engine = self.json["engines"][0]
        self.command = self.engine["command"]

    def backends(self, field, flag=0):
        return {item["value"]: item[field] for item in self.engine["flags"][flag]["backends"]}

    def launch(self, purpose):
        return next(item for item in self.engine["launches"] if item["purpose"] == purpose)


def tuned(folder, files, case, **fields):
    """Write a folder as `tune` does, with what `advise` reads of its record."""
    record = {"env": "vllm-0.36.0", "gpu": {"name": H100.name}, "files": list(files)}
    record |= {"variable": "VLLM_TUNED_CONFIG_FOLDER", "counts": [{"case": case}], **fields}
    write_tile_files(files | {"tuning.json": json.dumps(record)}, folder)
    return folder
