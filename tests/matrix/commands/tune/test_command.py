"""The whole command, on a toy engine in real workers, and its answers to bad input."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from narrowbench.harness.records.tiles import Tile
from narrowbench.matrix.base import source
from narrowbench.matrix.cli import main
from narrowbench.matrix.commands.tune import grid, layers
from narrowbench.matrix.planning.selection import Selection
from narrowbench.matrix.planning.tuned_tiles import read_tiles
from tests.matrix.advice.races import plan
from tests.support import ON_CPU, processes_with, script

CONFIG = {
    "model_type": "mixtral",
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
AXES = {"m": (16, 32, 64), "n": (128, 256), "k": (128,), "group": (1,), "warps": (4,)}


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """Gives the arguments that tune a small model in the toy engine."""
    stage_harness = source.stage_harness

    def with_toy(stage):
        harness = stage_harness(stage)
        engine = stage / "narrowbench/harness/adapters/torch/engine.py"
        shutil.copy(Path(__file__).with_name("toy_engine.py"), engine)
        return harness

    monkeypatch.setattr(source, "stage_harness", with_toy)
    monkeypatch.setattr(grid, "AXES", AXES | {"stages": (2, 3)})
    engine = layers.TunableEngine("torch", "torch/emulated", "--toy")
    monkeypatch.setattr(layers, "tunable_engines", lambda: {"torch": engine})
    monkeypatch.setattr(layers.TuningPlan, "adapter", "harness.adapters.torch.engine:adapter")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return ["tune", str(tmp_path / "config.json"), "torch", "--jobs=2", "--rounds=2"]


@pytest.mark.slow
def test_the_best_right_tile_is_written_whatever_the_others_do(
    toy, tmp_path, capsys, monkeypatch, private_cache
):
    out = tmp_path / "my tiles"
    # An earlier tuning's file must not pass for the default.
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/E=4,N=128.json").write_text("not JSON")
    monkeypatch.setenv("TOY_TILES", str(tmp_path))
    status = main([*toy, "--m", "1", "16", "--timeout=12", *ON_CPU, "--out", str(out)])
    printed, said = capsys.readouterr()
    assert status == 0, said

    default, best = Tile(16, 128, 128, 1, 4, 3).entry, Tile(32, 256, 128, 1, 4, 2).entry
    written = json.loads((out / "tiles/E=4,N=128.json").read_text())
    assert written == {"1": default, "12": default, "13": best, "24": best, "25": default}
    record = json.loads((out / "tuning.json").read_text())
    one, sixteen = record["counts"]
    assert (one["written_for"], sixteen["written_for"]) == (None, [13, 24])
    assert sixteen["interval"][0] < 2 < sixteen["interval"][1]
    assert len(sixteen["default_us"]) == len(sixteen["best_us"]) == 2

    question = plan(tmp_path / "config.json").question
    (stored,) = read_tiles(out, question, [record["env"]]).files.values()
    assert json.loads(stored) == written

    rejected = {str(Tile(**item["tile"])): item for item in record["rejected"]}
    for tile, (kind, text) in {
        "16x256x128 g1 w4 s3": ("wrong", "in the first call"),
        "16x256x128 g1 w4 s2": ("wrong", "probe "),
        "32x128x128 g1 w4 s3": ("error", "signal 11"),
        "32x128x128 g1 w4 s2": ("timeout", "no result within 12 s"),
        "16x128x128 g1 w4 s2": ("error", "out of shared memory"),
        "64x128x128 g1 w4 s3": ("error", "too tall"),
    }.items():
        assert (rejected[tile]["status"], text in rejected[tile]["reason"]) == (kind, True), tile
    assert "does not compile" in rejected["64x128x128 g1 w4 s3"]["reason"]

    assert "no: the default is as good" in printed
    assert "for 13 to 24\n" in printed
    assert "on the CPU" in printed
    assert shlex.split(printed.splitlines()[-1]) == ["export", f"TOY_TILES={out}"]
    assert "2 wrong" in said
    assert not processes_with(str(private_cache))
    assert main([*toy, *ON_CPU, "--out", str(out)]) == 2
    assert "already holds tuning.json" in capsys.readouterr().err


def test_a_worker_that_cannot_start_is_named(toy, tmp_path, capsys):
    body = f'[ "$2" = --fingerprint ] && exec {sys.executable} "$@"\necho no torch here; exit 7'
    python = script(tmp_path / "python", body)
    assert main([*toy, "--device=cpu", f"--python={python}", f"--out={tmp_path}/out"]) == 1
    assert "exit status 7; its last output was: no torch here" in capsys.readouterr().err
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["tuning.log"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("Qwen3-32B-FP8", "has no experts"),
        ("gpt-oss-20b", "experts in mxfp4 run on other kernels"),
        ("Qwen3-30B-A3B --set format=int4", "experts in int4 run on other kernels"),
        ("Qwen3-30B-A3B flashinfer", "reads no tile files"),
        ("Qwen3-30B-A3B --tp-sizes 1 2", "one TP size"),
        ("Qwen3-30B-A3B --m 20000", "at most 16384 tokens"),
        ("Qwen3-30B-A3B --set routing=uniform,skewed", "one value for each field"),
        ("Qwen3-30B-A3B --set ep_size=2", "use --ep-sizes"),
        ("Qwen3-30B-A3B --rounds 1", "--rounds"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(arguments, cause, tmp_path, capsys):
    assert main(["tune", *arguments.split(), f"--out={tmp_path}/out"]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def cases(model, env, **options):
    plan = layers.plan_tuning(model, env, Selection(ms=[8], **options))
    names = "n", "experts", "top_k", "format", "ep_size"
    return [tuple(target.cells[0].case[name] for name in names) for target in plan.targets]


def test_a_layer_is_tuned_in_its_checkpoints_format_unless_another_is_set(capsys):
    assert cases("Qwen3-30B-A3B", "vllm") == [(768, 128, 8, "bf16", 1)]
    assert capsys.readouterr().err == ""
    chosen = cases("Qwen3-30B-A3B", "vllm", settings=["format=fp8-channel"])
    assert chosen == [(768, 128, 8, "fp8-channel", 1)]
    assert "experts in bf16; these tiles are for a copy in fp8-channel" in capsys.readouterr().err


def test_sglang_also_gets_the_layer_that_a_fused_shared_expert_makes():
    plain, fused = (256, 256, 8, "fp8-block", 1), (256, 257, 9, "fp8-block", 1)
    assert cases("DeepSeek-V3", "vllm", tp_sizes=[8]) == [plain]
    assert cases("DeepSeek-V3", "sglang", tp_sizes=[8]) == [plain, fused]
    spread = cases("DeepSeek-V3", "sglang", tp_sizes=[8], ep_sizes=[8])
    assert spread == [(2048, 32, 8, "fp8-block", 8)]


def test_a_file_of_counts_routes_only_the_layer_that_it_fits(tmp_path, capsys):
    (tmp_path / "counts.json").write_text(json.dumps(list(range(1, 257))))
    selection = Selection(ms=[8], tp_sizes=[8], settings=[f"routing={tmp_path}/counts.json"])
    targets = layers.plan_tuning("DeepSeek-V3", "sglang", selection).targets
    assert [target.cells[0].case["routing"] == "uniform" for target in targets] == [False, True]
    assert "uniform routing" in capsys.readouterr().err
