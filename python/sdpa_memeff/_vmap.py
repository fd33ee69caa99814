"""vmap rules. The mapped dimension joins the batch where that costs nothing; otherwise the samples run one by one."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from sdpa_memeff._ops import Call, ops

aten = torch.ops.aten


class Signature(NamedTuple):
    """Where an op's arguments are."""

    query: int
    scores: tuple[int, ...]  # The masks, of which the last may be a bias.
    dropout_p: int
    query_starts: int | None = None
    needed: int | None = None  # Backward ops only.


_TOP_LEVEL = Signature(query=0, scores=(3,), dropout_p=5)


def _private_signature(start: int, needed: int | None = None) -> Signature:
    query, mask, bias, dropout_p, starts = (
        start + Call._fields.index(name) for name in ("query", "mask", "bias", "dropout_p", "query_starts")
    )
    return Signature(query, (mask, bias), dropout_p, starts, needed)


class _Mapped:
    """One call under vmap, with the mapped dimension first in each argument that has one."""

    def __init__(self, info: Any, in_dims: Sequence[Any], arguments: Sequence[Any]) -> None:
        self.samples: int = info.batch_size
        self.is_mapped = [isinstance(dim, int) for dim in in_dims]
        self.arguments = [a.movedim(dim, 0) if isinstance(dim, int) else a for a, dim in zip(arguments, in_dims)]

    def get(self, place: int | None) -> Any:
        """Trailing arguments that have their default values are left out."""
        return self.arguments[place] if place is not None and place < len(self.arguments) else None

    def sample_shape(self, place: int) -> tuple[int, ...]:
        return tuple(self.arguments[place].shape[self.is_mapped[place] :])

    def stacked(self, place: int) -> Tensor:
        tensor = self.arguments[place]
        return tensor if self.is_mapped[place] else tensor.expand(self.samples, *tensor.shape)

    def one_by_one(self, op: Any, same_dropout: bool = False) -> tuple[Any, Any]:
        device = self.arguments[0].device
        results = []
        for sample in range(self.samples):
            rewind = same_dropout and sample < self.samples - 1
            with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=rewind):
                results.append(op(*(a[sample] if mapped else a for a, mapped in zip(self.arguments, self.is_mapped))))
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacks = tuple(None if column[0] is None else torch.stack(column) for column in zip(*results))
        return stacks, tuple(None if stack is None else 0 for stack in stacks)


def _can_join_batch(call: _Mapped, where: Signature) -> bool:
    """Dropout depends on a sample's place in the batch, and a backward pass need not be mapped as its forward was."""
    if call.samples == 0:
        return True
    if call.get(where.dropout_p) or call.get(where.query_starts) is not None:
        return False
    batch = call.sample_shape(where.query)[0]
    return batch == 1 or all(
        _joins_as_a_view(call, where, place) for place in where.scores if call.get(place) is not None
    )


def _joins_as_a_view(call: _Mapped, where: Signature, place: int) -> bool:
    """A mask must vary over both the samples and the batch, or over neither. A bias's gradient always varies."""
    has_batch = (1, 1, 1, 1, *call.sample_shape(place))[-4] > 1
    varies_over_batch = has_batch and call.arguments[place].stride(-4) != 0
    needs_gradient = place == where.scores[-1] and where.needed is not None and call.get(where.needed)[3]
    return call.is_mapped[place] == varies_over_batch and (has_batch or not needs_gradient)


def _joined(call: _Mapped, where: Signature, op: Any) -> tuple[Any, Any]:
    batch = call.sample_shape(where.query)[0]

    def join(place: int, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if place in where.scores:
            shape = (1, 1, 1, 1, *call.sample_shape(place))[-4:]
            return call.stacked(place).reshape(call.samples, *shape).expand(-1, batch, -1, -1, -1).flatten(0, 1)
        if len(call.sample_shape(place)) < 2:  # The seed and the offset, which mean nothing without dropout.
            return argument[0] if call.is_mapped[place] else argument
        return call.stacked(place).flatten(0, 1)

    results = list(op(*(join(place, argument) for place, argument in enumerate(call.arguments))))
    dims = [None if result is None or result.dim() < 2 else 0 for result in results]
    results = [r if dim is None else r.unflatten(0, (call.samples, batch)) for r, dim in zip(results, dims)]
    if where.needed is not None and results[3] is not None:
        results[3] = results[3].reshape(call.samples, *call.sample_shape(where.scores[-1]))
    return tuple(results), tuple(dims)


def _rule(op: Any, where: Signature, info: Any, in_dims: Sequence[Any], *arguments: Any, **options: Any) -> Any:
    call, op = _Mapped(info, in_dims, arguments), functools.partial(op, **options)
    draws = where.needed is None and bool(call.get(where.dropout_p))
    if draws and info.randomness == "error":
        raise RuntimeError("sdpa_memeff: attention with dropout under vmap needs randomness='different' or 'same'")
    if _can_join_batch(call, where):
        return _joined(call, where, op)
    return call.one_by_one(op, same_dropout=draws and info.randomness == "same")


def _top_level(info: Any, in_dims: Sequence[Any], *arguments: Any, **options: Any) -> Any:
    """A mapped tensor hides from the shim that it needs a gradient, and so that the logsumexp is worth keeping."""
    keep = arguments[4] or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[:4]))
    op = aten._scaled_dot_product_efficient_attention.default
    return _rule(op, _TOP_LEVEL, info, in_dims, *arguments[:4], keep, *arguments[5:], **options)


def _dropout_uniforms(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    return _Mapped(info, in_dims, arguments).one_by_one(ops.dropout_uniforms)


def _map_dropout(op: Any, where: Signature, query: Tensor, *rest: Any, **options: Any) -> Any:
    """A rule only sees calls with a mapped argument, but the samples' dropout may have to differ without one."""
    level: Any = retrieve_current_functorch_interpreter()
    has_dropout = any(rest[where.dropout_p - 1 : where.dropout_p])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchVmapMode)):
        if has_dropout and torch._C._functorch.maybe_get_level(query) != level.level():
            query = torch._C._functorch._add_batch_dim(query.expand(level.batch_size(), *query.shape), 0, level.level())
        return op(query, *rest, **options)


def _register_rule(library: torch.library.Library, op: Any, where: Signature) -> None:
    torch.library.register_vmap(op, functools.partial(_rule, op, where), lib=library)


@contextlib.contextmanager
def aten_rules() -> Iterator[None]:
    """PyTorch's forward rule copies masks, and before torch 2.14 mishandles shared ones. It has no backward rule."""
    library = torch.library.Library("aten", "IMPL")
    forward = aten._scaled_dot_product_efficient_attention.default
    torch.library.register_vmap(forward, _top_level, lib=library)
    library.impl(forward, functools.partial(_map_dropout, forward, _TOP_LEVEL), "FuncTorchVmapMode")
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    _register_rule(library, backward, Signature(query=1, scores=(4,), dropout_p=9, needed=10))
    try:
        yield
    finally:
        library._destroy()


def register(library: torch.library.Library) -> None:
    forward, where = ops.attention.default, _private_signature(start=0)
    _register_rule(library, forward, where)
    library.impl(forward, functools.partial(_map_dropout, forward, where), "FuncTorchVmapMode")
    _register_rule(library, ops.attention_backward.default, _private_signature(start=7, needed=6))
    torch.library.register_vmap(ops.dropout_uniforms.default, _dropout_uniforms, lib=library)
