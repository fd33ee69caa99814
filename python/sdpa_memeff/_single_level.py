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


def wants_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


def wants_tangent(arguments: Sequence[Any]) -> bool:
    # There is only level 0. It is named, because a compiled graph enters it without telling forward_ad.
    return any(isinstance(a, Tensor) and torch._unpack_dual(a, 0)[1] is not None for a in arguments)


class Derivatives(torch.autograd.function._SingleLevelFunction):
    """Subclasses define `gradients` and `tangents`. Both see the op's arguments and results as flat sequences."""

    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        """One gradient or None for each argument."""
        raise NotImplementedError

    @staticmethod
    def tangents(arguments: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """One tangent or None for each result."""
        raise NotImplementedError

    @classmethod
    def record(cls, run: Callable[[], Sequence[Any]], arguments: Sequence[Any]) -> Any:
        """Calls `run` below autograd, and makes its results a differentiable function of `arguments`."""
        if not wants_gradient(arguments) and not wants_tangent(arguments):
            with torch._C._AutoDispatchBelowAutograd():
                return run()
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run_below() -> tuple[Any, ...]:
            # apply() switches both modes off, which would hide the op from the outer levels.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return tuple(run())

        with enable_single_level_autograd_function():
            return cls.apply(run_below, *arguments)  # type: ignore[attr-defined]

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
        results = run()
        values = (*arguments, *results)
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        ctx.constants = [None if isinstance(value, Tensor) else value for value in values]
        ctx.argument_count = len(arguments)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return results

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
