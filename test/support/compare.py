"""Runs a call and its backward pass, and measures both against float64."""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff

from .inputs import BF16, FP16, FP32, poisoned_memory, surround
from .reference import textbook
from .witness import our_kernels

sdpa = F.scaled_dot_product_attention


def attend(q, k, v, *, with_lse=False, **arguments):
    """The private op behind attention(), with the arguments of aten_ext/ops/call.h."""
    results = torch.ops.sdpa_memeff.attend(q, k, v, **arguments, enable_gqa=q.dim() > 2, wants_logsumexp=with_lse)
    return tuple(results) if with_lse else results[0]


class Error(NamedTuple):
    rms: float  # Over the exact result's rms.
    peak: float  # Over the exact result's largest element. Shows a single wrong element.
    row: float  # The worst row's rms over its own, or the median row's if that is larger. Shows a wrong small row.

    def within(self, limit):
        return all(own <= allowed for own, allowed in zip(self, limit, strict=True))

    def __str__(self):
        return f"rms {self.rms:.1e} peak {self.peak:.1e} row {self.row:.1e}"


# For well-conditioned inputs.
TOLERANCE = {FP32: Error(4e-6, 2e-5, 3e-5), FP16: Error(1e-3, 4e-3, 3e-3), BF16: Error(8e-3, 2.5e-2, 1.6e-2)}

# A row of these is a sum of terms that may cancel, and their size sets its error. tools/soak judges such rows closely.
CANCELLING, ROOM_FOR_CANCELLING = ("dq", "dk", "dm"), 20

# The largest error is one sample of a tail, too unsteady to compare two kernels by. So these many rows are pooled.
ROWS_BESIDE_A_PEER = 16


def _rms(tensor, dim=None):
    return tensor.square().mean(dim).sqrt()


def measure(got, want, floor=0.0, worst_rows=1, may_cancel=False):
    """`floor` stands in for the size of an exact result that is smaller, as 1 does for one that is zero.

    The peak and the row's error are each averaged over so many `worst_rows`. A row whose terms `may_cancel` can
    come out far smaller than they are, so its neighbours stand in for their size.
    """
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    got, want = (torch.atleast_2d(t.detach()).flatten(0, -2) for t in (got, want.double()))
    error, row_sizes = got - want, _rms(want, -1)

    def size(exact):
        return exact.clamp(min=floor).where(exact > 0, floor or 1.0)

    def worst(by_row):
        return by_row.topk(min(worst_rows, len(by_row))).values

    median_row = size(row_sizes.where(row_sizes > 0, torch.nan).nanmedian())
    rms = _rms(error) / size(_rms(row_sizes))
    peak = _rms(worst(error.abs().amax(-1))) / size(want.abs().amax())
    if may_cancel:
        row_sizes = F.max_pool1d(row_sizes[None], 5, stride=1, padding=2)[0]
    row = worst(_rms(error, -1) / row_sizes.maximum(median_row)).mean()
    return Error(*torch.stack([rms, peak, row]).tolist())


def _where_worst(got, want):
    wrong = ~got.isfinite()
    if wrong.any():
        return f"{int(wrong.sum())} of {got.numel()} not finite, first at {wrong.nonzero()[0].tolist()}"
    difference = (got.double() - want).abs()
    index = (difference == difference.max()).nonzero()[0].tolist()
    return f"{got[tuple(index)]:.5g} for {want[tuple(index)]:.5g} at {index}"


def _complaint(name, got, want, limit, floor, worst_rows=1):
    may_cancel = worst_rows == 1 and name in CANCELLING
    error = measure(got, want, floor, worst_rows, may_cancel)
    return "" if error.within(limit) else f"{name}: {error}, allowed {limit}; {_where_worst(got, want)}"


def assert_close(got, want, name="result", *, dtype=None, floor=0.0):
    """Within the tolerance of `dtype`, by default that of `got`. It takes any tensor, so it does not judge rows."""
    limit = TOLERANCE[dtype or got.dtype]._replace(row=torch.inf)
    complaint = _complaint(name, got.detach(), want.detach(), limit, floor)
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


@contextlib.contextmanager
def switched_off():
    was_enabled = sdpa_memeff.is_enabled()
    sdpa_memeff.disable()
    try:
        yield
    finally:
        if was_enabled:
            sdpa_memeff.enable()


def _fixed_limit(name, dtype, channels):
    limit = TOLERANCE[dtype]
    if channels == 1:  # Such a row averages nothing, and is as unsteady as a peak.
        limit = limit._replace(row=max(limit.row, limit.peak))
    return limit._replace(row=limit.row * ROOM_FOR_CANCELLING) if name in CANCELLING else limit


def _peer_limits(peer, tensors, grads, grad_outs, exact, floor, options):
    with switched_off():
        results = differentiate(peer, tensors, grads, grad_outs, **options)
    errors = {name: measure(results[name], want, floor, ROWS_BESIDE_A_PEER) for name, want in exact.items()}
    return {name: Error(*(2 * part for part in error)) for name, error in errors.items()}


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

    limits, rows = (
        {name: _fixed_limit(name, q.dtype, want.size(-1) if want.dim() else 1) for name, want in exact.items()},
        1,
    )
    if peer:
        limits, rows = _peer_limits(peer, tensors, grads, grad_outs, exact, floor, options), ROWS_BESIDE_A_PEER
    complaints = [_complaint(name, results[name], want, limits[name], floor, rows) for name, want in exact.items()]
    if any(complaints):
        shapes = " ".join(str(list(t.shape)) for t in tensors if t is not None)
        raise AssertionError(f"{q.dtype} {shapes} {options or ''}: " + " | ".join(filter(None, complaints)))
    return results
