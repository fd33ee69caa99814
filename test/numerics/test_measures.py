"""`check` fails on the errors that it is meant to see."""

import pytest
import torch

from support import BF16, Inputs, check, pytorch_efficient, sdpa

pytestmark = pytest.mark.usefixtures("efficient")


def check_with_errors(add_errors, **options):
    def run(*tensors, **options):
        out = sdpa(*tensors, **options)
        add_errors(out)
        return out

    torch.manual_seed(0)
    check(*Inputs("cpu").qkv(1, 2, 500, 500, 64, BF16), run=run, grads="", is_causal=True, **options)


def test_a_small_row_that_is_slightly_off():
    with pytest.raises(AssertionError, match=r"row [34]\.\de-02"):
        check_with_errors(lambda out: out[0, 1, 490].mul_(1.05))


def test_largest_errors_of_three_times_the_peers():
    check_with_errors(lambda out: None, peer=pytorch_efficient)
    with pytest.raises(AssertionError, match=r"at \[0, 0, \d+, 7\]"):
        check_with_errors(lambda out: out[0, 0, :16, 7].add_(0.015), peer=pytorch_efficient)
