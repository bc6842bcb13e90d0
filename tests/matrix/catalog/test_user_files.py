"""Shape files, model configs and the matrix, as people really save them."""

import json

import pytest

from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.environments.user_matrix import open_matrix
from narrowbench.matrix.catalog.environments.vendors import Matrix, built_in_table, load_matrix
from narrowbench.matrix.catalog.inputs.shape_files import MOST_SHAPES, read_shapes
from narrowbench.matrix.catalog.models import lookup
from narrowbench.matrix.catalog.models.lookup import load_models
from tests.support import ROOT

CLEAN = "m,n,k\n1,4096,14336\n64,7168,2048\n"
OBJECTS = [{"m": 1, "n": 4096, "k": 14336}, {"m": 64, "n": 7168, "k": 2048}]


@pytest.fixture
def plan_of(monkeypatch):
    """The plan that the real command line makes."""

    def plan(*arguments):
        orders = []
        monkeypatch.setattr(
            "narrowbench.matrix.execution.execute.execute",
            lambda order, where: orders.append(order),
        )
        monkeypatch.setattr("narrowbench.matrix.commands.run.conclude", lambda *outcome: 0)
        assert cli.main(["run", "vllm", "--suite=fp8-gemm", *map(str, arguments)]) == 0
        return orders[0].plan

    return plan


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        ("Größen für 2026\n\n" + CLEAN).encode("cp1252"),
        "Our m, n and k\nShapes, m, k, 2026\n" + CLEAN,
        'K,layer,M,N\n14336,down,1,4096\n2048,"up, fused\nand more",64,7168\n',
        ",,\nm,n,k,\n,,,\n1,4096,14336,\n\n# slow\nM,N,K\n64,7168,2048\n,,\n",
        ",m,n,k\n0,1.0,4096.0,14336.00\n1,64.0,7.168E+03,2048.0\n",
        "m;n;k\n1,0;4.096;14.336,00\n64;7 168;2'048\n",
        '"m","n","k"\n"1","4,096","14,336.0"\n"64","7,168","2048"\n',
        "| m | n | k |\n|---|--:|---|\n| 1 | 4096 | 14336 |\n| 64 | 7168 | 2048 |\n",
        CLEAN + "64,7168,2048\n",
        "row,m,n,k\n#1,1,4096,14336\n#off,2,128,128\n#2,64,7168,2048\n",
        f"```csv\n{CLEAN}```\n",
        '"layer\nname",m,n,k\na,1,4096,14336\nb,64,7168,2048\nTotal,65,11264,16384\n',
        json.dumps(OBJECTS),
        json.dumps({"title": "x", "shapes": OBJECTS}, indent=2).upper().encode("utf-8-sig"),
        '{"k": "14336", "m": 1.0, "n": 4096}\n\n{"m": 64, "n": 7168, "k": 2048, "note": []}\n',
    ],
)
def test_variants_of_a_shapes_file_give_one_plan(tmp_path, plan_of, content):
    expected = plan_of("--shape=1x4096x14336", "--shape=64x7168x2048")
    assert plan_of("--shapes", saved(tmp_path / "my shapes.txt", content)) == expected


@pytest.mark.parametrize(
    "content", ["m,k\n8,256", "m,n,k\n8,,256\n", '{"m": 8, "n": null, "k": 256}']
)
def test_a_cast_leaves_n_out(tmp_path, content):
    assert read_shapes(saved(tmp_path / "shapes", content)) == [{"m": 8, "k": 256}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header with the columns m, n and k"),
        ("m,n,k\n", "holds no shapes"),
        ("1,4096,4096\n", "line 1 holds sizes, but no header"),
        ("m,n,k\n\n1,4.000,2\n", "line 3: n is '4.000', which could be 4 or 4000"),
        ("m,n,k\n1,4,096,2048\n", "line 2 has 4 values for 3 columns"),
        ("m,k,n\n1,4096\n", "line 2 has 2 values for 3 columns"),
        ("m,n,k\n1,4096,\n", "line 2 has no k"),
        ("t\nm,n,k\n1,4096,2.5\n", "line 3: k is '2.5', not a whole number"),
        ("m,n,k\n1,1.43E+04,2\n", "line 2: n is '1.43E\\+04', which has lost its last digits"),
        ("m,n,k\n0,1,1\n", "line 2: m is '0', not a whole number from 1"),
        ("m,n,k\n1,-1,1\n", "line 2: n is '-1', not a positive"),
        ("m,n,k\n1,1,4k\n", "line 2: k is '4k'"),
        ("m,n,k\n1,1,1\n#DIV/0!,1,1\n", "line 3: m is '#DIV/0!'"),
        ("m,n,k,M\n1,1,1,2\n", "line 2 gives m twice"),
        ('[{"m": 1, "k": true}]', "entry 1: k is 'True'"),
        ('[{"m": 1, "k": 1}, [1, 2]]', "entry 2 is not like"),
        ('[{"m": 1,\n "k": }]', "is not JSON: .* line 2"),
        ('{"m":' * 300, "recursion limit"),
        (b"PK\3\4\0\0", "is not text"),
        ("m,k\n" + "1,1\n" * (MOST_SHAPES + 1), "more than the limit of 20000 shapes"),
        (" " * (17 << 20), "larger than the limit of 16 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unclear_shapes_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"shapes.csv.*{message}"):
        read_shapes(saved(tmp_path / "shapes.csv", content))


def config(kind, hidden, intermediate, heads, kv_heads, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": 2}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": kind, "rope_theta": 5e5, **sizes, **heads, **more}


LLAMA = config("llama", 4096, 14336, 32, 8)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("Llama-3.1-8B", LLAMA),
        ("Llama-3.3-70B", config("llama", 8192, 28672, 64, 8, head_dim=128)),
        ("Mistral-Large", config("mistral", 12288, 28672, 96, 8)),
        ("Qwen2.5-7B", config("qwen2", 3584, 18944, 28, 4)),
        ("Qwen2.5-32B", config("qwen2", 5120, 27648, 40, 8)),
        ("Qwen2.5-72B", config("qwen2", 8192, 29568, 64, 8)),
    ],
)
def test_a_config_gives_the_built_in_models_weights(tmp_path, plan_of, name, published):
    file, sizes = saved(tmp_path / "config.json", json.dumps(published)), ["--tp-sizes=1,2,4"]
    assert plan_of("--models", file, *sizes) == plan_of("--models", name, *sizes)
    for built_in, own in zip(
        *(lookup.planned([x], [1, 4]) for x in (name, str(file))), strict=True
    ):
        assert built_in.weights == own.weights


def test_only_the_dense_built_in_models_are_summed():
    assert [model.name for model in lookup.planned(["all"], [1])] == list(load_models().models)[:6]
    assert lookup.planned(["Qwen2.5-7B"], [8]) == []


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(LLAMA, sort_keys=True).encode("utf-16"),
        json.dumps(LLAMA | {"head_dim": None, "hidden_size": 4096.0, "limit": float("inf")}),
        json.dumps(LLAMA | {"intermediate_size": "14336"}),
        json.dumps({"model_type": "llava", "text_config": LLAMA}),
    ],
)
def test_variants_of_a_config_give_one_plan(tmp_path, plan_of, content):
    folder = saved(tmp_path / "my model, v2/config.json", content).parent
    assert plan_of("--models", folder, "--m=1") == plan_of("--models", "8B", "--m=1")


def test_few_kv_heads_are_repeated_and_a_stated_head_size_is_used(tmp_path):
    folder = tmp_path / "models--org--Small/snapshots/0a1b"
    saved(folder / "config.json", json.dumps(config("qwen3", 1024, 3072, 16, 2, head_dim=128)))
    model = lookup.read_layers(str(folder), 8)
    assert model.name == "org/Small"
    assert [(w.n, w.k) for w in model.layers] == [
        (512, 1024),
        (1024, 256),
        (768, 1024),
        (1024, 384),
    ]


@pytest.mark.parametrize(
    ("content", "tp_size", "message"),
    [
        (config("dbrx", 4096, 14336, 32, 8), 1, "model_type 'dbrx' is not one that"),
        (config("qwen2", 3584, 18944, 28, 4), 8, "8 does not divide the 28 attention heads of net"),
        (config("mistral", 12288, 28672, 96, 8), 3, "3 neither divides nor repeats the 8 KV heads"),
        (config("llama", 4096, 1001, 32, 8), 2, "2 does not divide the MLP width 1001"),
        (LLAMA | {"hidden_size": -1}, 1, "hidden_size is '-1', not a positive whole number"),
        ([LLAMA], 1, "has no model_type"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(tmp_path, capsys, content, tp_size, message):
    file = saved(tmp_path / "net/config.json", json.dumps(content))
    assert cli.main(["run", "vllm", f"--models={file}", f"--tp-sizes={tp_size}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# Größe\n\n{text}".encode("cp1252"),
        lambda text: text.replace("\n", " \n\t").replace(" = ", "=").rstrip().encode(),
    ],
)
def test_variants_of_a_matrix_file_give_one_matrix(tmp_path, resave):
    example = ROOT / "examples/my_matrix.toml"
    file = saved(tmp_path / "matrix.toml", resave(example.read_text()))
    assert open_matrix(file).vendors == open_matrix(example).vendors != load_matrix().vendors


def test_a_ceiling_that_names_no_implementation_is_refused():
    table = built_in_table()
    table["ceilings"] = [table["ceilings"][0] | {"op": "Copy"}]
    with pytest.raises(ValueError, match="the ceiling 'Copy' has no implementation 'torch/copy'"):
        Matrix.model_validate(table)
