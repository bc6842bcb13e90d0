"""`narrowbench layers`, and where a model's name leads."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.models import lookup, sources
from narrowbench.matrix.catalog.models.quantisation import SIDE_FILES
from tests.matrix.catalog.models.configs import LLAMA

ADAPTER = {"peft_type": "LORA", "base_model_name_or_path": "org/base"}
SIDE = {"quantization": {"quant_algo": "NVFP4"}}


def test_json_has_an_entry_for_each_layer(capsys):
    assert (
        cli.main(["layers", "gpt-oss-20b", "--tp-sizes=2", "--ep-sizes", "2", "--format=json"]) == 0
    )
    out, err = capsys.readouterr()
    dense = {"kind": "dense", "format": "bf16", "count": 24}
    assert json.loads(out) == [
        {"name": "qkv", "n": 2560, "k": 2880, **dense},
        {"name": "attention output", "n": 2880, "k": 2048, **dense},
        {"name": "experts", "kind": "moe", "n": 2880, "k": 2880, "format": "mxfp4", "count": 24}
        | {"experts": 16, "top_k": 4, "activation": "gpt-oss", "ep_size": 2},
    ]
    assert "Left out: the embedding and the output head; the routers" in err


@pytest.mark.parametrize(
    ("model", "kib"),
    [
        ("Llama-3.1-8B", [128]),
        ("Qwen3-30B-A3B", [96]),
        ("gpt-oss-20b", [24, 24]),
        ("DeepSeek-V3", [61 * 1152 / 1024]),
    ],
)
def test_attention_has_the_bytes_that_a_token_takes_in_the_cache(capsys, model, kib):
    assert cli.main(["layers", model, "--format=json", "--with-attention"]) == 0
    found = [layer for layer in json.loads(capsys.readouterr().out) if layer["kind"] == "attention"]
    assert [layer["count"] * layer["token_bytes"] / 1024 for layer in found] == kib


def test_text_has_a_table_for_each_size_and_json_takes_one(capsys):
    assert cli.main(["layers", "Qwen3-30B-A3B", "--tp-sizes", "1", "2"]) == 0
    out = capsys.readouterr().out
    assert "Qwen/Qwen3-30B-A3B, TP 2" in out
    assert "experts moe 384 2048 48 bf16 128 experts, top 8, silu" in " ".join(out.split())
    assert cli.main(["layers", "8B", "--tp-sizes=1,2", "--format=json"]) == 2


def test_every_part_of_a_name_that_fitted_one_of_the_first_seven_models_still_does():
    first = list(lookup.load_models().models)
    assert len(first) == 7
    for name in first:
        for part in {name[a:b] for a in range(len(name)) for b in range(a + 1, len(name) + 1)}:
            if sum(part.lower() in other.lower() for other in first) == 1:
                assert lookup.find_one(part).checkpoint.name == name
    assert [model.checkpoint.name for model in lookup.find(["all"])] == first


def test_a_folder_comes_before_a_newer_built_in_model_and_has_its_side_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "DeepSeek-V3").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    (folder / "hf_quant_config.json").write_text(json.dumps(SIDE))
    (folder / "other.json").write_text(json.dumps(LLAMA))
    assert lookup.read_layers("DeepSeek-V3").layers[0].format == "nvfp4"
    assert lookup.read_layers("DeepSeek-V3/config.json").layers[0].format == "nvfp4"
    assert lookup.read_layers("DeepSeek-V3/other.json").layers[0].format == "bf16"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("quant_config.json", {"zero_point": True, "q_group_size": 64, "w_bit": 4}),
        ("quantize_config.json", {"zero_point": True, "q_group_size": 64, "w_bit": 4}),
        ("quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("quantization_config.json", {"bits": 4, "group_size": 64, "data_type": "int"}),
    ],
)
def test_each_file_that_an_engine_reads_beside_the_config_gives_the_format(tmp_path, name, fields):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / name).write_text(json.dumps(fields))
    assert {(x.format, x.group_size) for x in lookup.read_layers(str(tmp_path)).layers} == {
        ("int4", 64)
    }


@pytest.mark.parametrize("file", ["", "adapter_config.json"])
def test_an_adapter_is_refused_with_the_name_of_its_base_model(tmp_path, file):
    (tmp_path / "adapter_config.json").write_text(json.dumps(ADAPTER))
    with pytest.raises(UsageError, match=r"is a LORA adapter.*name its base model, org/base"):
        lookup.read_layers(str(tmp_path / file))


class Hub(BaseHTTPRequestHandler):
    files = {"plain/config.json": LLAMA, "fp4/config.json": LLAMA, "fp4/hf_quant_config.json": SIDE}
    files |= {"flaky/config.json": LLAMA, "mirrored/config.json": LLAMA}
    errors = {"plain": (404, "EntryNotFound"), "gated": (403, "GatedRepo"), "flaky": (403, "")}
    files |= {"lora/adapter_config.json": ADAPTER}
    files |= {"plain@fp8/config.json": LLAMA | {"quantization_config": {"quant_method": "fp8"}}}
    errors |= {
        "mirrored": (404, ""),
        "lora": errors["plain"],
        "plain@v9": (404, "RevisionNotFound"),
    }

    def do_GET(self):
        _, _, repo, _, revision, name = self.path.split("/")
        repo += f"@{revision}" * (revision != "main")
        self.server.asked.add(name)
        found = self.files.get(f"{repo}/{name}")
        status, code = (200, "") if found else self.errors.get(repo, (404, "RepoNotFound"))
        body = json.dumps(found).encode()
        self.send_response(status)
        headers = {"ETag": f'"{len(body)}"', "X-Repo-Commit": "a" * 40, "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        point_at(server.server_port, monkeypatch)
        yield
        server.shutdown()
    assert server.asked <= {"config.json", "adapter_config.json", *SIDE_FILES}


def point_at(port, monkeypatch):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)


def format_of(name):
    sources.from_hub.cache_clear()
    return lookup.read_layers(name).layers[0].format


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("org/plain", "bf16"),
        ("org/mirrored", "bf16"),
        ("org/fp4", "nvfp4"),
        ("org/plain@fp8", "fp8-tensor"),
    ],
)
def test_a_hub_name_is_fetched_and_then_works_offline(monkeypatch, name, format):
    assert format_of(name) == format
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert format_of(name) == format
    with pytest.raises(UsageError, match="while HF_HUB_OFFLINE is set"):
        format_of("org/other")


@pytest.mark.usefixtures("hub")
def test_a_hub_that_is_down_is_not_waited_for(monkeypatch):
    assert format_of("org/fp4") == "nvfp4"
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited to try again"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(closed.getsockname()[1], monkeypatch)
        assert format_of("org/fp4") == "nvfp4"
        with pytest.raises(UsageError, match=r"no built-in model, file or folder.*refused"):
            format_of("models/typo")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "is gated"),
        ("org/lora", "name its base model, org/base"),
        ("org/plain@v9", "has no branch, tag or commit 'v9'"),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8", "has no such model"),
        ("org/flaky", "did not give its hf_quant_config.json"),
    ],
)
def test_a_hub_failure_names_its_cause(name, message):
    with pytest.raises(UsageError, match=message):
        format_of(name)
