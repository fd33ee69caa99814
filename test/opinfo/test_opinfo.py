"""PyTorch-style operator tests. Run them in a process of their own: importing op_db freezes torch.backends' flags."""

import functools

import torch
from opinfos import LOW_LEVEL, MULTI_HEAD, OURS, SDPA, SEED
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_device_type import OpDTypes, instantiate_device_type_tests, ops
from torch.testing._internal.common_utils import TestCase, parametrize, run_tests
from torch.utils._pytree import tree_leaves, tree_map_only

import sdpa_memeff
from support import FP32, Inputs, assert_close, our_kernels
from support.families import in_tiles, tiled_families

aten = torch.ops.aten


def on_our_kernels(test):
    """Runs the test with only our backend allowed, and on a GPU once for each set of kernels."""

    @functools.wraps(test)
    def wrapped(self, device, *args, **kwargs):
        with sdpa_memeff.enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            test(self, device, *args, **kwargs)
            for family in tiled_families() if self.device_type == "cuda" else []:
                with in_tiles(family):
                    test(self, device, *args, **kwargs)

    return wrapped


def map_floats(function, arguments):
    return tree_map_only(torch.Tensor, lambda t: function(t.detach()) if t.is_floating_point() else t, arguments)


def arguments_of(op, sample):
    """PyTorch draws from [-9, 9], where the softmax is a step and no tolerance can tell a fault from rounding."""
    arguments = (sample.input, *sample.args), sample.kwargs
    return arguments if op is OURS else map_floats(lambda t: t / 8, arguments)


def call(function, arguments):
    torch.manual_seed(SEED)
    return function(*arguments[0], **arguments[1])


def gradients(out, arguments, grad):
    leaves = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.requires_grad]
    return torch.autograd.grad(out, leaves, grad.to(out.dtype), materialize_grads=True)


def floor_for(op):
    """The layer's samples have results of two or four numbers, whose terms of size 1 may cancel."""
    return 1.0 if op is MULTI_HEAD else 0.0


class TestAttention(TestCase):
    @ops([OURS, SDPA, LOW_LEVEL, MULTI_HEAD])
    @on_our_kernels
    def test_output_matches_reference(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            arguments = arguments_of(op, sample)
            with our_kernels():
                out = call(op, arguments)
            self.assertEqual(out.dtype, dtype)
            assert_close(out, call(op.ref, map_floats(torch.Tensor.double, arguments)), floor=floor_for(op))

    @ops([OURS, SDPA, LOW_LEVEL, MULTI_HEAD])
    @on_our_kernels
    def test_gradients_match_reference(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype, requires_grad=True):
            given = map_floats(torch.Tensor.requires_grad_, arguments_of(op, sample))
            exact = map_floats(lambda t: t.double().requires_grad_(), given)
            with our_kernels(backward=True):
                out = call(op, given)
                grad = torch.randn_like(out)
                results = gradients(out, given, grad)
            for index, pair in enumerate(zip(results, gradients(call(op.ref, exact), exact, grad), strict=True)):
                assert_close(*pair, f"gradient {index}", floor=floor_for(op))

    @ops([OURS, SDPA, LOW_LEVEL], allowed_dtypes=[FP32])
    @on_our_kernels
    def test_noncontiguous_samples(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            dense, scattered = (call(op, arguments_of(op, s)) for s in (sample, sample.noncontiguous()))
            assert_close(scattered, dense.double())

    @ops([OURS, SDPA, LOW_LEVEL], allowed_dtypes=[FP32])
    @on_our_kernels
    def test_inputs_are_left_as_they_were(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype, requires_grad=True):
            arguments = map_floats(torch.Tensor.requires_grad_, arguments_of(op, sample))
            before = map_floats(torch.Tensor.clone, arguments)
            out = call(op, arguments)
            gradients(out, arguments, torch.ones_like(out))
            self.assertEqual(arguments, before, atol=0, rtol=0)

    @ops([OURS], dtypes=OpDTypes.none)
    @on_our_kernels
    def test_errors(self, device, op):
        for error in op.error_inputs(device):
            with self.assertRaisesRegex(error.error_type, error.error_regex):
                call(op, arguments_of(op, error.sample_input))

    @parametrize("entry", ["top_level", "low_level", "private", "private_packed"])
    @on_our_kernels
    def test_opcheck(self, device, entry):
        make = Inputs(device)
        q, k, v = (t.contiguous().requires_grad_() for t in make.qkv(1, 2, 70, 96, 32, FP32))
        bias = make.randn(1, 2, 70, 96, dtype=FP32).contiguous().requires_grad_()
        by_rows = [t.detach().transpose(1, 2).contiguous().requires_grad_() for t in (q, k, v)]
        starts = [torch.tensor(rows, dtype=torch.int32, device=device) for rows in ([0, 9, 70], [0, 50, 96])]
        op, args = {
            "top_level": (aten._scaled_dot_product_efficient_attention, (q, k, v, bias, True, 0.0, True)),
            "low_level": (aten._efficient_attention_forward, (*by_rows, bias, None, None, None, None, 0.0, 2, True)),
            "private": (torch.ops.sdpa_memeff.attention, (q, k, v, make.coin(70, 96), bias)),
            "private_packed": (torch.ops.sdpa_memeff.attention, (q, k, v, None, None, *starts, None, 61, 50, 20, 0)),
        }[entry]
        with our_kernels(backward=True):
            torch.library.opcheck(op.default, args)

    @on_our_kernels
    def test_fake_random_state_is_like_the_real_one_with_dropout(self, device):
        tensors = Inputs(device).qkv(1, 2, 70, 96, 32, FP32)
        op = torch.ops.sdpa_memeff.attention.default
        torch.library.opcheck(op, tuple(tensors), {"dropout_p": 0.5}, test_utils="test_faketensor")


instantiate_device_type_tests(TestAttention, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
