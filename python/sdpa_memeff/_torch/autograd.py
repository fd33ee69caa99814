"""Forward mode, torch.func and higher derivatives. The library has run the op, and asks us to record how.

The backward op is the gradient of <grad_out, out> + <grad_logsumexp, logsumexp>. Its Jacobian is therefore a Hessian,
and symmetric, so that the two tangents of `tangents.py` give every second derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import DIFFERENTIABLE, Call, define, ops
from sdpa_memeff._torch.single_level import Derivatives
from sdpa_memeff._torch.tangents import gradient_tangents, result_tangents


def _backward_op(call: Call, grad_out: Tensor | None, grad_logsumexp: Tensor | None) -> Any:
    grad_out = torch.zeros_like(call.out) if grad_out is None else grad_out
    return ops.attention_backward(**vars(call.replace(grad_out=grad_out, grad_logsumexp=grad_logsumexp)))


class Attention(Derivatives):
    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        call = Call.of(ops.attention, arguments)
        saved = dict(zip(("out", "logsumexp", "seed", "offset"), results))
        backward = call.replace(needed=Call.of(ops.attention, needed).differentiable[:4], **saved)
        found = dict(zip(DIFFERENTIABLE, _backward_op(backward, *grads[:2])))
        return [found.get(name) for name in vars(call)]

    @staticmethod
    def tangents(arguments: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]) -> Any:
        _, logsumexp, seed, offset = results
        call = Call.of(ops.attention, arguments).replace(seed=seed, offset=offset)
        return *result_tangents(call, Call.of(ops.attention, tangents).differentiable, logsumexp.size(2)), None, None


class AttentionBackward(Derivatives):
    """`out` and `logsumexp` only save the kernel work: the derivatives through them are part of the call's."""

    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        call, needs = (Call.of(ops.attention_backward, values) for values in (arguments, needed))
        found: dict[str, Tensor] = {}
        if needs.grad_out or needs.grad_logsumexp:
            length = (call.logsumexp if call.grad_logsumexp is None else call.grad_logsumexp).size(2)
            found.update(zip(("grad_out", "grad_logsumexp"), result_tangents(call, grads, length)))
        if any(needs.differentiable):
            found.update(zip(DIFFERENTIABLE, gradient_tangents(call, grads)))
        return [found.get(name) if wanted else None for name, wanted in vars(needs).items()]

    @staticmethod
    def tangents(arguments: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]) -> Any:
        call, direction = (Call.of(ops.attention_backward, values) for values in (arguments, tangents))
        totals = gradient_tangents(call, direction.differentiable)
        if direction.grad_out is not None or direction.grad_logsumexp is not None:  # The op is linear in these two.
            linear = _backward_op(call, direction.grad_out, direction.grad_logsumexp)
            totals = [total if part is None else total + part for total, part in zip(totals, linear)]
        return [None if result is None else total for result, total in zip(results, totals)]


def _attention(results: Sequence[Any], *arguments: Any) -> Any:
    return Attention.record(results, *Call.of(ops.attention, arguments))


def _attention_backward(results: Sequence[Any], *arguments: Any) -> Any:
    return AttentionBackward.record(results, *Call.of(ops.attention_backward, arguments))


def register(library: torch.library.Library) -> None:
    library.impl("derive_attention", _attention, "CompositeImplicitAutograd")
    library.impl("derive_attention_backward", _attention_backward, "CompositeImplicitAutograd")
    define(library, "unwrapped(Tensor tensor) -> Tensor", torch._C._functorch.get_unwrapped)
