"""`advise --tiles`: a folder from `tune` gets a server of its own."""

import json
import re

import pytest

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.tiles import TunedTiles
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.planning.server_rounds import server_job
from narrowbench.reports.results.load import load_results
from tests.matrix.advice.races import QWEN, plan, race, taking, tuned
from tests.matrix.advice.server_rows import SERVE, server, tried

NAME = "E=128,N=768,device_name=Test_GPU,dtype=fp8_w8a8,block_shape=[128,128].json"
FILES = {NAME: '{"1": {"BLOCK_SIZE_M": 16}}'}
CASE = {"m": 1, "n": 768, "k": 2048, "experts": 128, "top_k": 8, "format": "fp8-block"}
UNTUNED = {("moe", name): taking(100, tuned=False) for name in ("vllm/default", "vllm/triton")}


def order(tiles, model=QWEN, **options):
    return plan(model, servers={"traffic": Traffic(users=[32]), "tiles": tiles}, **options)


@pytest.fixture
def tiles(tmp_path):
    return tuned(tmp_path / "tiles", FILES, CASE)


def test_tiles_that_speed_up_the_server_are_advised_with_their_backend(tmp_path, tiles):
    found = race(tmp_path / "out", UNTUNED, order(tiles), server=server({"--tiles": 1.1}, 0))
    assert found.command == f"VLLM_TUNED_CONFIG_FOLDER=TILES {SERVE} --moe-backend triton"
    assert found.launch("advised")["served"][0]["speedup"] == pytest.approx(1.1)
    assert found.launch("advised")["steps"] == []
    assert "Put the path of the folder from tune in place of TILES." in found.text
    assert "fallback tile" not in found.text

    results = load_results([found.folder])
    jobs = {
        x.impl: server_job(*results.runs.values(), x) for x in results.measurements if x.is_server
    }
    job = jobs["vllm/moe-backend=triton+tiles=tuned"]
    assert (job.arguments, job.tile_files) == (["--moe-backend", "triton"], FILES)
    assert jobs["vllm/default"].tile_files == {}


def test_tiles_that_gain_too_little_on_a_server_are_not_advised(tmp_path, tiles):
    found = race(tmp_path / "out", UNTUNED, order(tiles), server=server({"--tiles": 1.02}, 0))
    assert found.command == SERVE
    assert "The tuned tiles were tried, and are not advised." in found.text
    assert "| --moe-backend triton and the tuned tiles | 1022 |" in found.text


def test_advice_with_a_fallback_tile_says_how_to_try_better_ones(tmp_path):
    found = race(tmp_path, UNTUNED, order(None), server=server({}, 0))
    assert f"tune {QWEN} vllm-0.36.0 --out tiles. Then add --tiles tiles --resume" in found.text


@pytest.mark.parametrize(
    ("fields", "outcomes", "cause"),
    [
        ({"gpu": {"name": "Another GPU"}}, {}, "they were tuned on Another GPU"),
        (
            {},
            {("moe", "vllm/triton"): taking(1, status="wrong")},
            "the backend that reads them has",
        ),
    ],
)
def test_tiles_that_cannot_apply_get_no_server(tmp_path, fields, outcomes, cause):
    spec = order(tuned(tmp_path / "tiles", FILES, CASE, **fields))
    found = race(tmp_path / "out", outcomes, spec, server=server({"--tiles": 2}, 0))
    assert not any("tiles" in impl for _, impl in tried(found))
    assert f"The tuned tiles were not tried, since {cause}" in found.text


def test_a_line_that_quantises_the_experts_drops_their_tiles(tmp_path):
    tiles = tuned(tmp_path / "tiles", FILES, CASE | {"format": "bf16"})
    spec = order(tiles, "Qwen3-30B-A3B", with_slow=True)
    gains = {"--tiles": 1.1, "--quantization": 1.5}
    found = race(tmp_path / "out", {}, spec, server=server(gains, 0))
    assert found.command.startswith("VLLM_TUNED_CONFIG_FOLDER=")
    assert found.launch("lossy")["choices"] == {"--quantization": "fp8", "--kv-cache-dtype": "fp8"}


@pytest.mark.parametrize(
    ("files", "fields", "options", "cause"),
    [
        ({}, {}, {}, "has no tile file, since tune found none that gains"),
        (FILES, {"env": "vllm-0.35.0"}, {}, "is for vllm-0.35.0, not for vllm-0.36.0"),
        (FILES, {}, {"tp_sizes": [2]}, "at TP 2 has n=384,k=2048,experts=128,top_k=8 in fp8-block"),
        (FILES, {}, {"model": "Qwen3-8B"}, "Qwen/Qwen3-8B at TP 1 has none"),
        (FILES, {}, {"tp_sizes": [2], "ep_sizes": [2]}, "--tiles needs a server, but under expert"),
        ({NAME: "{"}, {}, {}, "is not JSON"),
        (FILES, {"files": ["gone.json"]}, {}, "gone.json: No such file"),
        (FILES, {"files": ["../tiles/tuning.json"]}, {}, "it names what tune never writes"),
        (FILES, {"counts": 3}, {}, "tuning.json is damaged"),
    ],
)
def test_tiles_for_something_else_are_refused_before_any_work(
    tmp_path, files, fields, options, cause
):
    folder = tuned(tmp_path / "tiles", files, CASE)
    record = folder / "tuning.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | fields))
    with pytest.raises(UsageError, match=re.escape(cause)):
        order(folder, **options)


def test_a_folder_that_is_not_from_tune_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"takes a folder from tune, and .* has no tuning\.json"):
        order(tmp_path)
    with pytest.raises(UsageError, match="absent does not exist"):
        order(tmp_path / "absent")
    (tmp_path / "tuning.json").write_text("{}")
    with pytest.raises(UsageError, match="is a file; give its folder"):
        order(tmp_path / "tuning.json")
    with pytest.raises(UsageError, match=r"is damaged, at env\. Run tune again"):
        order(tmp_path)


def test_tiles_saved_on_windows_are_the_same_tiles(tiles):
    plain = order(tiles).question.tiles
    (tiles / NAME).write_text(FILES[NAME] + "\r\n", encoding="utf-16")
    assert order(tiles).question.tiles == plain


@pytest.mark.parametrize("path", ["../a.json", "/a.json", "a/../../b.json", "sitecustomize.py"])
def test_stored_tiles_cannot_name_a_file_that_a_worker_should_not_write(path):
    with pytest.raises(ValueError, match="JSON files within their folder"):
        TunedTiles(env="vllm", gpu=None, variable="V", files={path: "{}"})
