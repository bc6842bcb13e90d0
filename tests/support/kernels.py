"""FP8 GEMM kernels with known faults. Each breaks one thing in a correct kernel."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from narrowbench.harness.adapters import Needs, Prepared


def product(a, b):
    return (a.dequantize() @ b.dequantize().T).bfloat16()


def spoiled(spoil):
    @Needs()
    def adapter(inputs):
        def run():
            out = product(inputs.a, inputs.b)
            spoil(out)
            return out

        return Prepared(run)

    return adapter


correct = spoiled(lambda out: None)
one_bad_row = spoiled(lambda out: out[-1].mul_(1.02))
one_bad_column = spoiled(lambda out: out[:, 7].mul_(1.05))
one_bad_element = spoiled(lambda out: out[3, 5].zero_().add_(150))
one_nan = spoiled(lambda out: out[3, 5].fill_(float("nan")))
biased = spoiled(lambda out: out.mul_(1 + 2**-7))


@Needs()
def writes_nothing(inputs):
    return Prepared(inputs.empty_output)


@Needs()
def leaves_a_right_answer_in_free_memory(inputs):
    product(inputs.a, inputs.b)
    return Prepared(inputs.empty_output)


@Needs()
def returns_a_prefilled_buffer(inputs):
    out = product(inputs.a, inputs.b)
    return Prepared(lambda: out)


@Needs()
def copies_a_cached_result(inputs):
    cached = product(inputs.a, inputs.b)
    return Prepared(cached.clone)


@Needs()
def lags_one_call(inputs):
    history = [product(inputs.a, inputs.b)]

    def run():
        history.append(product(inputs.a, inputs.b))
        return history.pop(0)

    return Prepared(run)


@Needs()
def skips_the_last_row(inputs):
    out = product(inputs.a, inputs.b)

    def run():
        out[:-1] = product(inputs.a, inputs.b)[:-1]
        return out

    return Prepared(run)


@Needs()
def drops_a_k_block(inputs):
    scales = inputs.a.scales.clone()
    scales[:, -1] = 0
    return Prepared(lambda: product(replace(inputs.a, scales=scales), inputs.b))


def _transposed(operand):
    return replace(operand, scales=operand.scales.T.reshape(operand.scales.shape))


@Needs()
def transposes_a_scales(inputs):
    return Prepared(lambda: product(_transposed(inputs.a), inputs.b))


@Needs()
def transposes_b_scales(inputs):
    return Prepared(lambda: product(inputs.a, _transposed(inputs.b)))


@Needs()
def returns_float32(inputs):
    return Prepared(lambda: product(inputs.a, inputs.b).float())


@Needs()
def returns_one_row(inputs):
    return Prepared(lambda: product(inputs.a, inputs.b)[:1])


def wrong_in_calls(is_bad):
    @Needs()
    def adapter(inputs):
        calls = iter(range(10**6))
        return Prepared(lambda: product(inputs.a, inputs.b) * (2 if is_bad(next(calls)) else 1))

    return adapter


@Needs()
def scribbles_on_its_inputs(inputs):
    def run():
        # Too small a change to show in the output.
        inputs.b.scales.view(torch.int32)[0, 0] += 1
        return product(inputs.a, inputs.b)

    return Prepared(run)


def _raise(out):
    raise RuntimeError(f"no kernel image in {Path.home()}/build/kernel.so")


def _hang(out):
    # The child stands for a compiler. Tests find it by the job's folder in its command line.
    subprocess.Popen(["sh", "-c", "sleep 600; :", f"hung-compiler {sys.argv[1]}"])
    print("about to hang")
    time.sleep(600)


def _fault_the_gpu(out):
    out.flatten()[torch.tensor([2**40], device=out.device)].sum().item()


raises = spoiled(_raise)
segfaults = spoiled(lambda out: os.kill(os.getpid(), signal.SIGSEGV))
exits_quietly = spoiled(lambda out: os._exit(0))
hangs = spoiled(_hang)
faults_the_gpu = spoiled(_fault_the_gpu)


_operators = torch.library.Library("testing", "FRAGMENT")
_operators.define("declared_only(Tensor a) -> Tensor")

misspelt_operator = spoiled(lambda out: torch.ops.aten._scaled_mm_v9(out))
misspelt_module = spoiled(lambda out: __import__("torch._C_stabel"))
operator_with_wrong_arguments = spoiled(lambda out: torch.ops.aten._scaled_mm_v2.default(out, 3))
operator_with_no_kernel = spoiled(lambda out: torch.ops.testing.declared_only(out))


def _compile_once(out):
    """Stands for a JIT compiler and its tuner, and says who did what."""
    cache, is_helper = Path(os.environ["TRITON_CACHE_DIR"]), "--compile-ahead" in sys.argv
    cache.mkdir(exist_ok=True)
    for name in (f"{len(out)}.cubin", f"{len(out)}.best_config"):
        if not (cache / name).exists():
            (cache / name).write_text("helper" if is_helper else "worker")
    if not is_helper:
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
        assert not children, "a helper is still running"


def _compile_one_slowly(out):
    _compile_once(out)
    for _ in range(200 * (len(out) == 3)):
        if not Path(os.environ["TRITON_CACHE_DIR"], "124.cubin").exists():
            time.sleep(0.1)


def _compile_when_there_is_room(out):
    tried = Path(os.environ["TRITON_CACHE_DIR"]).with_name(f"{len(out)}.tried")
    if "--compile-ahead" in sys.argv and not tried.exists():
        tried.touch()
        raise torch.OutOfMemoryError("CUDA out of memory.")
    _compile_once(out)


def _wait_for_another_helper(out):
    """Stands for a library that takes minutes to build, and that two variants need."""
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    if len(out) in (2, 3) and "--compile-ahead" in sys.argv:
        deadline = time.monotonic() + 200
        while not (cache / "4.cubin").exists():
            assert time.monotonic() < deadline, "no other helper came"
            time.sleep(0.1)
    _compile_once(out)


compiles_when_there_is_room = spoiled(_compile_when_there_is_room)
holds_up_two_helpers = spoiled(_wait_for_another_helper)
compiles, compiles_one_slowly = spoiled(_compile_once), spoiled(_compile_one_slowly)
# A user's own build is slower where its interpreter sets this.
dawdles = spoiled(lambda out: time.sleep(0.25 if os.environ.get("BUILD") == "slow" else 0.025))
