"""Calls that go wrong only with many items for each block, or beside unmapped memory. The fuzzer runs and judges them.

They run in two worker processes, which disturb each other, and whose crash leaves this process its GPU.
"""

import itertools
from functools import partial

import pytest

from fuzzer import trial, workers
from fuzzer.cases import Case

pytestmark = pytest.mark.gpu


def assert_all_pass(cases):
    outcomes = workers.run(iter(cases), [partial(trial.run_case, device="cuda")] * 2, patience=300)
    failures = [f"{case}: {outcome.faults or outcome.skipped}" for case, outcome in outcomes if not outcome.passed]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_staged_bias_is_read_before_the_next_one_overwrites_it(dtype):
    sizes = {"batch": 14, "heads": 8, "key_heads": 8, "queries": 1408, "layout": "tokens"}
    assert_all_pass(
        Case(dtype=dtype, **sizes, keys=keys, head_dim=width, value_dim=width, bias=bias, grads=grads)
        for keys, width, bias, grads in itertools.product((469, 472), (64, 112, 128), ("1h1k", "1hqk"), ("", "qkv"))
    )


@pytest.mark.parametrize("way", ["object", "aten"])
def test_packed_wide_heads_touch_nothing_outside_their_tensors(way):
    sizes = {"heads": 4, "key_heads": 4, "queries": 6000, "keys": 6000, "sequences": 3, "after": 0, "layout": "tokens"}
    widths = [("bfloat16", 264, 264), ("bfloat16", 72, 224), ("float16", 224, 72), ("float32", 192, 128)]
    assert_all_pass(
        Case(way=way, dtype=dtype, **sizes, head_dim=head_dim, value_dim=value_dim, edge=edge, grads=grads)
        for (dtype, head_dim, value_dim), edge, grads in itertools.product(widths, ("start", "end"), ("", "qkv"))
    )
