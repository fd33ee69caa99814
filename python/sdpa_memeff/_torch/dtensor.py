"""DTensor: telling the shim which tensors are distributed, and correcting how PyTorch shards the efficient ops."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import Call, define
from sdpa_memeff._torch.patches import Patch, wrap

_FORWARD = torch.ops.aten._scaled_dot_product_efficient_attention
_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward
_HEADS = 1  # The dimension.


def _with_every_gradient(propagate: Callable[..., Any], propagator: Any, schema: Any) -> Any:
    """Before torch 2.14, sharding propagation fails unless the backward op returns a gradient for its mask. Let it plan
    for one; DTensor copes when the real op then returns none."""
    if schema.op is _BACKWARD.default:
        call = Call.of(_BACKWARD, schema.args_schema).replace(grad_input_mask=[True] * 4)
        schema = type(schema)(schema.op, tuple(call), schema.kwargs_schema)
    return propagate(propagator, schema)


def _head_shards(spec: Any) -> int:
    """A strided shard is not a Shard, but has its `dim`."""
    return math.prod(ranks for ranks, p in zip(spec.mesh.shape, spec.placements) if getattr(p, "dim", None) == _HEADS)


def _with_whole_groups(select: Callable[..., Any], strategy: Any, schema: Any = None) -> Any:
    """DTensor cuts the heads of Q and of K each on their own. Unless the ranks divide the K/V heads, a rank then gets
    query heads whose K/V head is on another, so those ways to shard are taken out of its choice."""
    if schema is not None and schema.op in (_FORWARD.default, _BACKWARD.default):
        call = Call.of(schema.op.overloadpacket, schema.args_schema)
        key_heads, place = call.key.shape[_HEADS], list(vars(call)).index("query")
        if call.query.shape[_HEADS] != key_heads:
            strategy = copy.copy(strategy)
            strategy.strategies = [
                s for s in strategy.strategies if key_heads % _head_shards(s.input_specs[place]) == 0
            ]
    return select(strategy, schema)


def _correct_propagation(propagation: Any) -> None:
    wrap(propagation, "_select_min_cost_strategy", _with_whole_groups)
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        wrap(propagation.ShardingPropagator, "_propagate_tensor_meta_non_cached", _with_every_gradient)


PROPAGATION = Patch("torch.distributed.tensor._sharding_prop", _correct_propagation)


def _is_dtensor(tensor: Tensor) -> bool:
    """Without importing DTensor's slow module."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def register(library: torch.library.Library) -> None:
    define(library, "is_dtensor(Tensor tensor) -> bool", _is_dtensor)
