"""Autograd kernels in Python that also work under torch.func.

torch.library.register_autograd has no forward mode and refuses torch.func's transforms. Those reach an op's autograd
kernel once for each level, as they do for PyTorch's own ops, so a kernel records one level and passes the call on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad


class Derivatives(torch.autograd.function._SingleLevelFunction):
    """Subclasses define these two as static methods. Both see the op's arguments and results as flat sequences."""

    gradients: Callable[..., Any]  # (arguments, results, grads, needed) -> a gradient or None for each argument
    tangents: Callable[..., Any]  # (arguments, results, tangents) -> a tangent or None for each result

    @classmethod
    def record(cls, results: Sequence[Any], *arguments: Any) -> Any:
        """Makes what an op gave below autograd a differentiable function of its arguments."""
        with enable_single_level_autograd_function():
            return cls.apply(results, *arguments)  # type: ignore[attr-defined]

    @staticmethod
    def forward(ctx: Any, results: Sequence[Any], *arguments: Any) -> tuple[Any, ...]:
        values = (*arguments, *results)
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        ctx.constants = [None if isinstance(value, Tensor) else value for value in values]
        ctx.argument_count = len(arguments)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> tuple[Any, ...]:  # type: ignore[override]
        arguments, results = _restore(ctx, ctx.saved_tensors)
        return None, *cls.gradients(arguments, results, grads, ctx.needs_input_grad[1:])

    @classmethod
    def jvp(cls, ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:  # type: ignore[override]
        # Forward mode is off in here, but an outer level may have to differentiate the tangents.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [t if t is None else torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors]
            return tuple(cls.tangents(*_restore(ctx, primals), tangents))


def _restore(ctx: Any, tensors: Sequence[Tensor | None]) -> tuple[list[Any], list[Any]]:
    values = [constant if tensor is None else tensor for tensor, constant in zip(tensors, ctx.constants)]
    return values[: ctx.argument_count], values[ctx.argument_count :]
