from collections import Counter
from dataclasses import replace

import pytest

from narrowbench.harness.records.text import slow_lines
from narrowbench.matrix import cli
from narrowbench.matrix.base.errors import SetupError, UsageError
from narrowbench.matrix.catalog.environments.locks import Lock, read_lock, write_lock
from narrowbench.matrix.catalog.environments.vendors import load_matrix
from narrowbench.matrix.catalog.inputs.shape_text import parse_shape
from narrowbench.matrix.catalog.suites import load_suites
from narrowbench.matrix.planning.plan import make_plan
from narrowbench.matrix.planning.selection import Selection

MATRIX = load_matrix()


def plan(*envs, shapes=(), **selection):
    selection["shapes"] = list(map(parse_shape, shapes))
    chosen = Selection(**{"suites": ["fp8-gemm"]} | selection)
    return make_plan(MATRIX, load_suites(), MATRIX.select(list(envs)), chosen).cells


def test_the_main_job_plans_the_upstream_shapes_for_each_vendors_own_kernels():
    cells = plan("sglang", "vllm")
    contenders = [cell for cell in cells if cell.role == "contender"]
    weights = (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)
    upstream = [(m, n, k) for m in (64, 128, 4096) for n, k in weights]
    decode = [(m, n, k) for m in (1, 8, 32) for n, k in weights[-2:]]
    shapes = Counter(tuple(map(cell.case.get, "mnk")) for cell in contenders)
    assert shapes == dict.fromkeys(upstream + decode, 12)
    assert Counter((cell.env, cell.role) for cell in cells) == {
        ("sglang-0.5.23", "ceiling"): 3,
        ("sglang-0.5.23", "contender"): 7 * 21,
        ("sglang-0.5.23", "yardstick"): 21,
        ("vllm-0.36.0", "ceiling"): 3,
        ("vllm-0.36.0", "contender"): 5 * 21,
    }


def test_variants_share_one_yardstick_which_prefers_the_torch_environment():
    cells = plan("vllm", "torch", shapes=["8x128x128"], settings=["scales=float32, POW2"])
    assert [cell.env for cell in cells if cell.role == "yardstick"] == ["torch-2.16.0"]
    scales = [cell.case["scales"] for cell in cells if cell.impl == "vllm/triton"]
    assert scales == ["float32", "pow2"]


def test_an_environment_with_nothing_selected_is_left_out():
    cells = plan("torch", "vllm", impls=["*/deepgemm"], quick=True)
    assert {cell.env for cell in cells} == {"vllm-0.36.0"}
    assert [cell.impl for cell in cells if cell.role != "ceiling"] == ["vllm/deepgemm"] * 3


def test_repeats_and_other_spellings_give_the_same_plan():
    shapes = ["64X128X256", " 64 x 128 x 256", "64\u00d7128\u00d7256"]
    assert plan("vllm", "vllm-0.36.0", shapes=shapes) == plan("vllm", shapes=["64x128x256"])


@pytest.mark.parametrize("text", ["m=64,n=128,k=256", "k=256,m=64,n=128", " M = 64, N=128, K=256,"])
def test_a_shape_may_name_its_axes_in_any_order(text):
    assert plan("vllm", shapes=[text]) == plan("vllm", shapes=["64x128x256"])
    assert {cell.parts.shape for cell in plan("vllm", shapes=[text])} >= {"64x128x256"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vlm", "unknown environment 'vlm'; choose from torch-2.11.0, torch,"),
        ("--suite fp4", "unknown suite 'fp4'; choose from attention, fp8-gemm"),
        ("vllm --impl sglang/*", "--impl 'sglang/*' matches none of"),
        ("--suite fp8-gemm --shape 64x128", "takes MxNxK"),
        ("--suite mx-cast --suite fp8-gemm --shape 64x128", "fp8-gemm has no such case"),
        ("--suite mx-cast --suite nvfp4-gemm --set dtype=fp16", "mx-cast has no such case"),
        ("--suite mx-cast --models all", "no --models or --m"),
        ("torchao --suite fp8-gemm", "torchao-0.18.0 cannot run fp8-gemm"),
        ("transformer-engine --m 16", "leave no case for transformer-engine-2.21.0"),
        ("--set block_size=0", "must be a positive whole number"),
        ("--set inputs=weights.pt", "or a .safetensors file"),
        ("--models llama", "could be any of meta-llama/Llama-3.1-8B-Instruct, meta-llama/"),
        ("--models bert", "'bert' is not one of"),
        ("--models Qwen3-30B-A3B-PF8", "did you mean Qwen/Qwen3-30B-A3B-FP8?"),
        ("--models ./absent", "'./absent' does not exist"),
        ("--tp-sizes 1 3", "3 does not divide K = 4096 of the 4096x4096 weight of meta-llama/"),
        ("--tp-sizes 0", "--tp-sizes"),
        ("--m 1 -5", "--m"),
        ("--m 1.5", "--m"),
        ("--m --quick", "--m"),
        ("--m 4 --shape 8x128x128", "--m contradicts --shape"),
        ("--shape 64,128,256", "is not MxNxK"),
        ("--shape m=1,n=128,k=", "is not MxNxK, MxK or NAME=VALUE"),
        ("--shape m=1,128,128", "is not MxNxK, MxK or NAME=VALUE"),
        ("--shape m=1.5,k=128", "is not MxNxK, MxK or NAME=VALUE"),
        ("--shape m=-1,k=128", "is not MxNxK, MxK or NAME=VALUE"),
        ("--shape =", "is not MxNxK, MxK or NAME=VALUE"),
        ("--shape m=1,k=128,M=2", "gives m twice"),
        ("--shape m=0,k=128", "from 1 to"),
        ("--shape m=1,n=128,q=128", "m=1,n=128,q=128"),
        ("--shape 1x128 --shape m=1,n=128", "m=1,n=128"),
        ("--suite fp8-gemm --shape m=1,k=128", "takes MxNxK"),
        ("--shape 0x128x128", "from 1 to"),
        ("--shape 1x1x99999999999", "from 1 to"),
        ("--set pow2", "is not FIELD=VALUE"),
        ("--set scale=pow2", "unknown field 'scale'"),
        ("--set scales=", "choose from float32, pow2"),
        ("--baseline nobody", "--baseline 'nobody' matches none of"),
        ("--python ./missing", "not an executable"),
        ("--python vlm=sh", "unknown environment 'vlm'"),
        ("--python sh --runner venv", "belongs to the existing runner"),
        ("torch vllm --runner existing --python torch=sh", "--python vllm-0.36.0=PATH"),
        ("--timeout 0", "--timeout must be more than 0"),
        ("--timeout nan", "--timeout must be more than 0"),
        ("--device cpu --gpu 0", "contradicts"),
        ("--runner lxc", "'lxc' is not one of"),
        ("--out used", "already holds run.jsonl"),
        ("--out used/run.jsonl", "is a file"),
    ],
)
def test_bad_usage_exits_2_at_once_and_names_the_cause(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/run.jsonl").write_text("precious")
    assert cli.main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert [file.name for file in tmp_path.rglob("*")] == ["used", "run.jsonl"]
    assert (tmp_path / "used/run.jsonl").read_text() == "precious"


def markers(python):
    return {"python_full_version": python, "sys_platform": "linux", "platform_machine": "x86_64"}


@pytest.mark.parametrize("env", MATRIX.environments(), ids=lambda env: env.name)
def test_each_lock_is_current_hashed_and_names_no_host(env):
    lock = read_lock(env)
    assert "://" not in lock.text
    lines = lock.text.replace("\\\n", "").splitlines()
    assert all("--hash=sha256:" in line for line in lines if not line.startswith("#"))
    for python in ("3.11.7", "3.12.3"):
        pins = lock.pins(markers(python))
        assert pins[env.libraries[0]] == env.version
        assert {"torch", "numpy", "nvidia-ml-py"} <= pins.keys()


def test_differences_from_a_lock_follow_its_markers():
    lock = Lock(
        f"a==1 ; python_full_version < '3.12' \\\n    --hash=sha256:{0:064}\n"
        f"a==2 ; python_full_version >= '3.12' \\\n    --hash=sha256:{0:064}\n"
        f"b==0.10 \\\n    --hash=sha256:{0:064}\nc==1\nwindows-only==1 ; sys_platform == 'win32'\n"
    )
    found = lock.differences({"a": "2", "b": "0.1", "d": "4"}, markers("3.12.3"))
    assert [(item.package, item.locked, item.installed) for item in found] == [
        ("b", "0.10", "0.1"),
        ("c", "1", None),
        ("d", None, "4"),
    ]


@pytest.mark.slow
def test_locking_keeps_pins_until_asked_to_upgrade_and_a_failure_loses_nothing(tmp_path):
    env = replace(MATRIX.environments()[0], requires=["six==1.15.0"], folder=tmp_path / "pin")
    with pytest.raises(UsageError, match="has no lock"):
        read_lock(env)
    first = write_lock(env, upgrade=False)

    wider = replace(env, requires=["six<=1.16.0"])
    with pytest.raises(UsageError, match="the matrix has changed"):
        read_lock(wider)
    assert write_lock(wider, upgrade=False) == first
    with pytest.raises(SetupError, match="locking"):
        write_lock(replace(env, requires=["six==1.15.0", "six==1.16.0"]), upgrade=True)
    assert read_lock(wider) == first
    assert write_lock(wider, upgrade=True).pins({}) == {"six": "1.16.0"}


@pytest.mark.parametrize(
    ("selection", "is_planned"),
    [({}, False), ({"with_slow": True}, True), ({"impls": ["vllm/flashinfer-cutlass"]}, True)],
)
def test_a_backend_that_compiles_for_minutes_runs_only_when_asked_for(selection, is_planned):
    chosen = Selection(suites=["moe"], **selection)
    planned = make_plan(MATRIX, load_suites(), MATRIX.select(["vllm"]), chosen)
    assert ("vllm/flashinfer-cutlass" in {cell.impl for cell in planned.cells}) is is_planned
    assert planned.slow_left_out == (
        [] if is_planned else ["moe vllm/flashinfer-cutlass", "moe vllm/humming"]
    )


def test_a_glob_of_only_slow_backends_names_the_option():
    with pytest.raises(UsageError, match="add --slow"):
        plan("vllm", suites=["moe"], impls=["*/flashinfer-cutlass"])


def test_no_default_is_left_out_as_slow():
    slow = (impl for own in MATRIX.implementations.values() for impl in own if own[impl].is_slow)
    assert not any(impl.endswith("/default") for impl in slow)


def test_only_sglang_runs_deepseeks_shared_expert_as_one_more():
    fused = [x for x in plan("vllm", "sglang", suites=["moe"]) if x.case.get("routing") == "shared"]
    assert {(x.env, x.case["experts"], x.case["top_k"]) for x in fused} == {
        ("sglang-0.5.23", 257, 9)
    }


def test_attention_plans_only_the_backends_that_are_for_a_layer(capsys):
    options = "run vllm --suite attention --models gpt-oss-20b --set window=0,32 --dry-run"
    assert cli.main([*options.split(), "--runner=venv"]) == 0
    cells = capsys.readouterr().out
    assert "window=32" in cells
    assert "window=0" not in cells
    assert "vllm/flash-attn " in cells
    assert "mla" not in cells
    assert "turboquant" not in cells


def test_slow_backends_are_named_under_their_own_suite():
    stored = ["attention sglang/trtllm-mha", "moe vllm/humming", "vllm/flashinfer-cutlass"]
    opening = "as slow to compile, which --slow adds:"
    assert slow_lines(stored, {"attention"}) == [
        f"Left out of attention {opening} sglang/trtllm-mha."
    ]
    assert slow_lines(stored, {"moe", "fp8-gemm"}) == [
        f"Left out of moe {opening} vllm/flashinfer-cutlass, vllm/humming."
    ]


def test_a_shape_that_does_not_fit_the_named_suite_is_told_which_axes_are_wrong():
    shape = {"m": 1, "q": 1, "ctx": 10, "heads": 4, "kv_heads": 2, "head_dim": 64}
    matrix, selection = load_matrix(), Selection(suites=["attention"], shapes=[shape])
    with pytest.raises(UsageError, match=r"It lacks context\. There is no axis ctx$"):
        make_plan(matrix, load_suites(), matrix.select(["torch"]), selection)
