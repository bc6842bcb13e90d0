"""`--set routing=FILE`."""

import json

import pytest
import torch

from narrowbench.harness.operations import routing
from narrowbench.matrix.base.errors import UsageError
from narrowbench.matrix.catalog.inputs.routing_files import Routings
from tests.support import ON_CPU, contenders, narrowbench

COUNTS = [30, 0, 10, 20]
LAYER = {"experts": 4, "ep_size": 1, "top_k": 2}


def named(tmp_path, data):
    (file := tmp_path / "counts.csv").write_bytes(data)
    routings = Routings()
    return routings, routings.named(str(file))


@pytest.mark.parametrize(
    "data",
    [
        b"[30, 0, 10.0, 20]",
        b"30,0,10,20\n",
        b"30 0 10 20",
        b"30\r\n0\r\n\r\n10\r\n20\r\n",
        b"\xef\xbb\xbfExpert;Count\n0;30\n1;0\n2;10\n3;20\n",
        b"3.0e+01\n0.0e+00\n1.0e+01\n2.0e+01\n",
        b"expert,count\n0,30\n3,20\n2,10\n",
        b",count\n0,30\n3,20\n2,10\n1,0\n",
        b",tokens,expert_id\n0,30,0\n1,20,3\n2,10,2\n",
        b"sep=,\nexpert,count\n0,30\n2,10\n3,20\n",
        b"Routing of block 3,\n,\nexpert,count\n0,30\n2,10\n3,20\nTotal,60\n",
        b"| Expert | Tokens |\n|---|--:|\n| 0 | 30 |\n| 2 | 10 |\n| 3 | 20 |\n",
        b"count\n30\n0\n10\n20\n",
        b'{"3": 20, "0": 30, "2": 10}',
    ],
)
def test_counts_are_read_however_they_were_saved(tmp_path, data):
    routings, name = named(tmp_path, data)
    assert {key: json.loads(text) for key, text in routings.files.items()} == {
        f"{name}.routing.json": COUNTS
    }


@pytest.mark.parametrize(
    "data", [b'expert,count\n0,"1,200"\n1,35\n', b"expert;count\n0;1.200\n1;35\n"]
)
def test_a_count_may_have_a_thousands_separator(tmp_path, data):
    assert list(named(tmp_path, data)[0].files.values()) == [b"[1200, 35]"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no counts"),
        (b"3\n-1\n", "line 2: a count of tokens is '-1'"),
        (b"[1, 0.25]", "item 2: a count of tokens is '0.25'"),
        (b"0,30\n1,10\n", "several columns"),
        (b"nan\n", "a count of tokens is 'nan'"),
        (b"layer,expert,count\n0,0,5\n1,0,7\n", "line 3: expert 0 has a count already"),
        (b"expert,count\n99999999999,5\n", "line 2: an expert's number is '99999999999'"),
        (b"expert,count\n0,1,200\n", "line 2 has 3 values for 2 columns"),
    ],
)
def test_what_would_be_a_guess_is_refused(tmp_path, data, cause):
    with pytest.raises(UsageError, match=cause):
        named(tmp_path, data)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [({"ep_size": 2}, "for 4 experts, but the layer has 8"), ({"top_k": 4}, "to 3 experts")],
)
def test_counts_must_fit_a_layer(tmp_path, capsys, layer, cause):
    routings, name = named(tmp_path, json.dumps(COUNTS).encode())
    fits, misfit = LAYER | {"routing": name}, LAYER | layer | {"routing": name}
    assert routings.fitting([fits, misfit], dict) == [fits]
    assert cause in capsys.readouterr().err
    with pytest.raises(UsageError, match=cause):
        routings.fitting([misfit], dict)


def test_skewed_routing_favours_some_experts_and_gives_no_token_one_twice():
    uniform, skewed = (
        routing.choose(name, 4096, 2, 16, torch.device("cpu")) for name in ("uniform", "skewed")
    )
    assert (skewed[:, 0] != skewed[:, 1]).all()
    assert uniform.flatten().bincount().max() < 600 < 1800 < skewed.flatten().bincount().max()


@pytest.mark.slow
def test_a_run_routes_as_the_file_says_and_stores_it(tmp_path):
    (file := tmp_path / "counts.json").write_text(json.dumps(COUNTS))
    shape = "--shape=m=6,n=128,k=128,experts=4,top_k=2"
    options = ["--suite=moe", shape, "--set=format=bf16", f"--set=routing={file}", *ON_CPU]
    narrowbench("run", "torch", *options, "--out", out := tmp_path / "out")

    (row,) = contenders(out)
    three_experts, tokens, routes = 3 * 3 * 128 * 128 * 2, 6 * 128 * 2, 6 * 2 * 8
    assert (row["status"], row["input_bytes"]) == ("ok", three_experts + tokens + routes)
    stored = out / "user" / f"{row['case']['routing']}.routing.json"
    assert json.loads(stored.read_text()) == COUNTS
