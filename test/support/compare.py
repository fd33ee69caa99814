"""Runs a call and its backward pass, and measures both against float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff

from .inputs import BF16, FP16, FP32, poisoned_memory, surround
from .reference import textbook
from .witness import our_kernels

sdpa = F.scaled_dot_product_attention


class Error(NamedTuple):
    """Each is relative to the same norm of the exact result."""

    rms: float  # Steady enough to compare two implementations by.
    peak: float  # Shows a single wrong element.

    def within(self, limit):
        return self.rms <= limit.rms and self.peak <= limit.peak

    def __str__(self):
        return f"rms {self.rms:.1e} peak {self.peak:.1e}"


# For well-conditioned inputs.
TOLERANCE = {FP32: Error(4e-6, 2e-5), FP16: Error(1e-3, 4e-3), BF16: Error(8e-3, 2.5e-2)}


def measure(got, want, floor=0.0):
    """`floor` stands in for the size of an exact result that is smaller, as 1 does for one that is zero."""
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    want = want.detach().double()
    both = got.detach() - want, want
    norms = [t.norm() / t.numel() ** 0.5 for t in both] + [t.abs().amax() for t in both]
    norms = torch.stack(norms).view(2, 2).tolist()
    return Error(*(error / (max(size, floor) or 1.0) for error, size in norms))


def _where_worst(got, want):
    wrong = ~got.isfinite()
    if wrong.any():
        return f"{int(wrong.sum())} of {got.numel()} not finite, first at {wrong.nonzero()[0].tolist()}"
    difference = (got.double() - want).abs()
    index = (difference == difference.max()).nonzero()[0].tolist()
    return f"{got[tuple(index)]:.5g} for {want[tuple(index)]:.5g} at {index}"


def _complaint(name, got, want, limit, floor):
    error = measure(got, want, floor)
    return "" if error.within(limit) else f"{name}: {error}, allowed {limit}; {_where_worst(got, want)}"


def assert_close(got, want, name="result", *, dtype=None, floor=0.0):
    """Within the tolerance of `dtype`, by default that of `got`."""
    complaint = _complaint(name, got.detach(), want.detach(), TOLERANCE[dtype or got.dtype], floor)
    assert not complaint, complaint


def differentiate(function, tensors, grads, grad_outs, **options):
    """Calls function(q, k, v, attn_mask). Returns "out", "lse" if it returns a pair, and "dq" and so on by `grads`."""
    leaves = {
        n: t if t is None else t.detach().requires_grad_(n in grads) for n, t in zip("qkvm", tensors, strict=False)
    }
    outputs = function(*leaves.values(), **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {name: output.detach() for name, output in zip(("out", "lse"), outputs, strict=False)}
    if grads:
        grad_outs = [grad.to(output.dtype) for grad, output in zip(grad_outs(outputs), outputs, strict=True)]
        gradients = torch.autograd.grad(outputs, [leaves[n] for n in grads], grad_outs)
        results |= {f"d{n}": gradient for n, gradient in zip(grads, gradients, strict=True)}
    return results


def pytorch_efficient(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """PyTorch's own efficient backend, with inputs in the form it insists on. The CPU has none, and gets the model."""
    if not q.is_cuda:
        return textbook(q, k, v, attn_mask, is_causal, scale, enable_gqa)
    scale, value_dim = q.size(-1) ** -0.5 if scale is None else scale, v.size(-1)
    padded = (F.pad(t.repeat_interleave(q.size(1) // t.size(1), 1), (0, -t.size(-1) % 8)) for t in (q, k, v))
    mask = attn_mask if attn_mask is None else attn_mask.contiguous()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return sdpa(*padded, mask, is_causal=is_causal, scale=scale)[..., :value_dim]


def _peer_limits(peer, tensors, grads, grad_outs, exact, floor, options):
    was_enabled = sdpa_memeff.is_enabled()
    sdpa_memeff.disable()
    try:
        results = differentiate(peer, tensors, grads, grad_outs, **options)
    finally:
        if was_enabled:
            sdpa_memeff.enable()
    errors = {name: measure(results[name], want, floor) for name, want in exact.items()}
    # The peak is one sample of the error's tail, and two sound kernels differ in it by more than they do in the mean.
    return {name: Error(2 * error.rms, 6 * error.peak) for name, error in errors.items()}


def check(
    q, k, v, mask=None, *, grads="qkv", run=sdpa, reference=textbook, peer=None, grad_std=1.0, floor=0.0, **options
):
    """Asserts that `run` uses our kernels and agrees with `reference` in float64. Returns its results by name.

    Both are called as (q, k, v, mask, **options). `grads` names the inputs whose gradients are compared: q, k, v, m.
    The error may be TOLERANCE or, given a `peer`, twice the peer's error.
    """
    tensors, drawn = (q, k, v, mask), []

    def grad_outs(outputs):
        if not drawn:
            drawn.extend(surround((torch.randn(t.shape, device=t.device) * grad_std).to(q.dtype)) for t in outputs)
        return drawn

    doubles = [t.double() if t is not None and t.is_floating_point() else t for t in tensors]
    exact = differentiate(reference, doubles, grads, grad_outs, **options)
    with poisoned_memory(q.device), our_kernels(backward=bool(grads)):
        results = differentiate(run, tensors, grads, grad_outs, **options)
    assert results["out"].dtype == q.dtype

    limits = dict.fromkeys(exact, TOLERANCE[q.dtype])
    if peer:
        limits = _peer_limits(peer, tensors, grads, grad_outs, exact, floor, options)
    complaints = [_complaint(name, results[name], want, limits[name], floor) for name, want in exact.items()]
    if any(complaints):
        shapes = " ".join(str(list(t.shape)) for t in tensors if t is not None)
        raise AssertionError(f"{q.dtype} {shapes} {options or ''}: " + " | ".join(filter(None, complaints)))
    return results
