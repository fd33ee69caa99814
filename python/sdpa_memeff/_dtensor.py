"""Tells the shim which tensors are DTensors, without importing their slow module."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import define

_NEEDED = 10  # The place of grad_input_mask among the backward op's arguments.


@functools.cache
def _allow_masks_without_a_gradient(dtensor: Any) -> None:
    """Before torch 2.14, sharding propagation fails unless the backward op returns a gradient for its mask. Let it plan
    for one; DTensor copes when the real op then returns none."""
    propagator = dtensor._op_dispatcher.sharding_propagator
    propagate = propagator._propagate_tensor_meta_non_cached

    def with_every_gradient(schema: Any) -> Any:
        if schema.op is torch.ops.aten._scaled_dot_product_efficient_attention_backward.default:
            arguments = (*schema.args_schema[:_NEEDED], [True] * 4, *schema.args_schema[_NEEDED + 1 :])
            schema = type(schema)(schema.op, arguments, schema.kwargs_schema)
        return propagate(schema)

    propagator._propagate_tensor_meta_non_cached = with_every_gradient


def _is_distributed(tensor: Tensor) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None or not isinstance(tensor, dtensor):
        return False
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        _allow_masks_without_a_gradient(dtensor)
    return True


def register(library: torch.library.Library) -> None:
    define(library, "is_distributed(Tensor tensor) -> bool", _is_distributed)
