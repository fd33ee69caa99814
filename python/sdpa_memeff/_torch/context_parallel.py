"""Makes PyTorch's ring attention take any length on the efficient op, as it does on flash and cuDNN.

That op pads its logsumexp, which the ring merges and halves as though it had the query's length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_memeff._ops import LOGSUMEXP_PADDING, ops, unobserved
from sdpa_memeff._torch.patches import Patch, wrap

_FORWARD = torch.ops.aten._scaled_dot_product_efficient_attention
_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward


def _is(op: Any, packet: Any) -> bool:
    return op is packet or op is packet.default


def _forward_step(op: Any, query: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    out, logsumexp, *rest = op(query, *arguments, **options)
    return out, logsumexp[..., : query.size(2)], *rest


def _backward_step(op: Any, *, logsumexp: Tensor, **arguments: Any) -> Any:
    """PyTorch's own kernel, which may be the one that runs, reads the padding."""
    padded = F.pad(logsumexp, (0, -logsumexp.size(2) % LOGSUMEXP_PADDING), value=torch.inf)
    return op(logsumexp=padded, **arguments)


def _forward(ring: Callable[..., Any], group: Any, dim: int, op: Any, *arguments: Any, **options: Any) -> Any:
    return ring(group, dim, functools.partial(_forward_step, op) if _is(op, _FORWARD) else op, *arguments, **options)


def _backward(ring: Callable[..., Any], group: Any, dim: int, op: Any, *arguments: Any, **options: Any) -> Any:
    if _is(op, _BACKWARD):
        if options["dropout_p"] and group.size() > 1 and unobserved(ops.is_our_offset, options["philox_offset"], True):
            raise RuntimeError(
                "sdpa_memeff: context parallel attention with dropout would give wrong gradients, because PyTorch's "
                "ring keeps the random state of only one of its steps. Pass dropout_p=0."
            )
        op = functools.partial(_backward_step, op)
    return ring(group, dim, op, *arguments, **options)


def _patch_ring(attention: Any) -> None:
    wrap(attention, "_templated_ring_attention", _forward)
    wrap(attention, "_templated_ring_attention_backward", _backward)


RING = Patch("torch.distributed.tensor.experimental._context_parallel._attention", _patch_ring)
