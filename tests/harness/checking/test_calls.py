"""Kernels that are wrong only sometimes, or whose work is not inside the timed call."""

import collections
import itertools
import threading
import time

import pytest
import torch

from narrowbench.harness.checking import repeats
from narrowbench.harness.checking.trials import Subject
from narrowbench.harness.judges import WrongResultError
from narrowbench.harness.operations import OPERATIONS
from narrowbench.harness.timing import host_costs
from tests.harness.checking.subjects import (
    EVERY,
    GEMMS,
    adapter_of,
    assert_wrong,
    bits,
    copies,
    measure,
    pending,
    per_call,
    with_one_bad_tile,
)


def bad_in_calls(is_bad):
    def prepare(given):
        calls = itertools.count(1)
        return lambda: with_one_bad_tile(given.honest()) if is_bad(next(calls)) else given.honest()

    return prepare


def subject_of(bench, op, prepare):
    return Subject.prepare(
        adapter_of(op, prepare), OPERATIONS[op].build(pending(op).case, bench.device)
    )


@pytest.mark.parametrize("op", EVERY)
def test_the_first_call_is_judged(bench, op):
    assert_wrong(measure(bench, op, bad_in_calls(lambda call: call == 1)), step="first-call")


@pytest.mark.parametrize("op", EVERY)
@pytest.mark.slow
def test_one_bad_tile_in_one_call_of_ten_is_wrong(bench, op):
    assert_wrong(measure(bench, op, bad_in_calls(lambda call: call % 10 == 0)))


@pytest.mark.parametrize("bad", [1, 2, 40, 66])
def test_each_of_the_repeated_calls_is_judged(bench, bad):
    assert 0.9**repeats.CALLS < 0.001
    with pytest.raises(WrongResultError) as caught:
        repeats.judge_every_call(subject_of(bench, "fp8-gemm", bad_in_calls(lambda n: n == bad)))
    assert caught.value.reason.fields["call"] == bad


@pytest.mark.parametrize("op", GEMMS[::3])
@pytest.mark.slow
def test_a_right_kernel_whose_bits_do_not_repeat_passes(bench, op):
    seen = set()

    def product(given):
        a, b = given.matrices()
        order = torch.randperm(a.shape[1], device=a.device)
        out = (a[:, order] @ b[:, order].T).bfloat16()
        seen.add(int(out.view(torch.int16).sum()))
        return out

    assert measure(bench, op, per_call(product), m=256, k=1024).status == "ok"
    assert len(seen) > 30


@pytest.mark.parametrize("op", EVERY)
def test_answers_that_were_computed_ahead_are_stale(bench, op):
    def prepare(given):
        ready = given.honest()
        return lambda: copies(ready)

    assert_wrong(measure(bench, op, prepare), step="fresh-before")


def cached_by(key):
    def prepare(given):
        known = {}

        def run():
            if (found := key(given.live)) not in known:
                known[found] = given.honest()
            return copies(known[found])

        return run

    return prepare


@pytest.mark.parametrize("op", EVERY)
def test_a_cache_with_a_sound_key_is_wrong(bench, op):
    row = measure(bench, op, cached_by(lambda x: bits(x).cpu().numpy().tobytes()))
    assert_wrong(row, "cached", probe="same-work")


@pytest.mark.parametrize("key", [lambda x: x._version, torch.Tensor.data_ptr])
def test_a_cache_by_the_tensors_identity_is_stale(bench, key):
    assert_wrong(measure(bench, "fp8-quant", cached_by(key)), step="fresh-before")


@pytest.mark.parametrize("key", [lambda x: int(bits(x).sum()), lambda x: int(bits(x[0]).sum())])
def test_a_cache_that_hides_its_saving_is_caught_by_lookalikes(bench, key):
    def prepare(given):
        known = {}
        return lambda: copies(known.setdefault(key(given.live), given.honest()))

    assert measure(bench, "fp8-quant", prepare).probe == "lookalike-inputs"


class Late(torch.Tensor):
    pass


class LateTuple(tuple):
    def __iter__(self):
        return super().__iter__()


def subclassed(raw):
    return raw.as_subclass(Late) if isinstance(raw, torch.Tensor) else list(map(subclassed, raw))


@pytest.mark.parametrize("op", EVERY)
def test_a_tensor_subclass_is_no_output(bench, op):
    row = measure(bench, op, per_call(lambda given: subclassed(given.honest())))
    assert_wrong(row, "wrong-form", found="a Late")


@pytest.mark.parametrize("wrap", [iter, LateTuple, lambda raw: (x for x in raw)])
def test_a_container_that_runs_code_is_no_output(bench, wrap):
    assert_wrong(measure(bench, "fp8-quant", per_call(lambda g: wrap(g.honest()))), "wrong-form")


def test_a_named_tuple_is_plain(bench):
    pair = collections.namedtuple("Pair", "data scales")
    assert measure(bench, "fp8-quant", per_call(lambda g: pair(*g.honest()))).status == "ok"


def test_work_that_is_left_to_a_thread_is_wrong(bench):
    threads = []

    def compute(given):
        answer = given.honest()
        out = torch.zeros_like(answer)
        threads.append(threading.Timer(0.05, out.copy_, [answer]))
        threads[-1].start()
        return out

    assert_wrong(measure(bench, "fp8-gemm", per_call(compute)))
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("joins", [True, False])
def test_a_stream_of_its_own_must_be_joined(gpu_bench, joins):
    side = torch.cuda.Stream()

    def prepare(given):
        def run():
            answer = given.honest()
            out = torch.empty_like(answer)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(20):
                    torch.full((1 << 26,), 1.0, device="cuda")
                out.copy_(answer)
            answer.record_stream(side)
            if joins:
                torch.cuda.current_stream().wait_stream(side)
            return out

        return run

    row = measure(gpu_bench, "fp8-gemm", prepare)
    assert (row.status, row.probe) == (("ok", None) if joins else ("wrong", "every-call"))


def product_with(given, weights):
    return (given.matrices()[0] @ weights.float().T).bfloat16()


@pytest.mark.parametrize("op", GEMMS)
@pytest.mark.parametrize("when", ["ahead", "in the first call"])
@pytest.mark.slow
def test_weights_that_were_widened_ahead_are_not_ranked(bench, op, when):
    def prepare(given):
        kept = [given.matrices()[1]] if when == "ahead" else []

        def run():
            kept[:] = kept or [given.matrices()[1]]
            return product_with(given, kept[0])

        return run

    row = measure(bench, op, prepare)
    assert row.status == "ok"
    assert row.unranked.startswith("widens the weights ahead")
    assert f"not ranked: {row.unranked}" in row.notes


@pytest.mark.parametrize("op", GEMMS[::3])
def test_repacked_weights_and_a_workspace_are_fair(bench, op):
    def prepare(given):
        given.arguments["b"] = given["b"].T.contiguous().T
        workspace = torch.empty_like(given.matrices()[1])
        return lambda: product_with(given, workspace.copy_(given.matrices()[1]))

    row = measure(bench, op, prepare)
    assert (row.status, row.unranked) == ("ok", None)


def test_a_call_that_blocks_or_dawdles_is_marked(gpu_bench):
    x = torch.ones(1024, device="cuda")

    def dawdles():
        x.cos()
        time.sleep(0.002)
        return x.sin()

    def costs(run):
        return host_costs.host_costs(run, gpu_bench.timer(run))

    assert costs(x.cos) == []
    assert costs(lambda: x.cos().sum().item()) == [host_costs.BLOCKS]
    assert costs(dawdles) == [host_costs.SLOW_HOST, host_costs.GAPS]
