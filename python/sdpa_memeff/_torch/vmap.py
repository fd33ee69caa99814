"""vmap rules. The mapped dimension joins the batch where that costs nothing; otherwise the samples run one by one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.autograd_function import custom_function_call_vmap_helper
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

from sdpa_memeff._ops import Call, defaults_of, ops
from sdpa_memeff._torch.patches import Patch, overriding_quietly

_FORWARD = torch.ops.aten._scaled_dot_product_efficient_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
_VMAP_MODE = torch.DispatchKeySet(torch.DispatchKey.FuncTorchVmapMode)
_BROADCAST_RANKS = {"mask": 4, "bias": 4, "attn_bias": 4, "key_ranges": 4, "alibi_slopes": 2, "sinks": 2}
_aten_rules = torch.library.Library("aten", "IMPL")


class _Mapped:
    """One call under vmap, by its arguments' names, with the mapped dimension first in each that has one."""

    def __init__(self, op: Any, info: Any, in_dims: Sequence[Any], arguments: Sequence[Any]) -> None:
        self.samples: int = info.batch_size
        dims = {name: dim for name, dim in zip(defaults_of(op), in_dims) if isinstance(dim, int)}
        self.mapped = dims.keys()
        self.arguments = {n: a.movedim(dims[n], 0) if n in dims else a for n, a in zip(defaults_of(op), arguments)}
        # PyTorch's ops have other names for these.
        self.bias = "bias" if "bias" in self.arguments else "attn_bias"
        self.needed = self.arguments.get("needed") or self.arguments.get("grad_input_mask")  # None in a forward op.
        self.scores = [name for name in ("mask", self.bias) if self.arguments.get(name) is not None]

    def sample_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.arguments[name].shape[name in self.mapped :])

    def broadcast_shape(self, name: str) -> tuple[int, ...]:
        """The same, from the batch on."""
        return (1, 1, 1, 1, *self.sample_shape(name))[-_BROADCAST_RANKS[name] :]

    def stacked(self, name: str) -> Tensor:
        tensor = self.arguments[name]
        return tensor if name in self.mapped else tensor.expand(self.samples, *tensor.shape)

    def one_by_one(self, op: Any, same_dropout: bool = False) -> tuple[Any, Any]:
        device = next(iter(self.arguments.values())).device
        results = []
        for sample in range(self.samples):
            rewind = same_dropout and sample < self.samples - 1
            with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=rewind):
                results.append(op(*(a[sample] if name in self.mapped else a for name, a in self.arguments.items())))
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        stacks = tuple(None if column[0] is None else torch.stack(column) for column in zip(*results))
        return stacks, tuple(None if stack is None else 0 for stack in stacks)


def _can_join_batch(call: _Mapped) -> bool:
    """Dropout depends on a sample's place in the batch, and a backward pass need not be mapped as its forward was."""
    if call.samples == 0:
        return True
    has_own_lengths = any(call.arguments.get(name) is not None for name in ("query_starts", "block_table"))
    if call.arguments.get("dropout_p") or has_own_lengths:
        return False
    return call.sample_shape("query")[0] == 1 or all(_joins_as_a_view(call, name) for name in call.scores)


def _joins_as_a_view(call: _Mapped, name: str) -> bool:
    """A mask must vary over both the samples and the batch, or over neither. A bias's gradient always varies."""
    has_batch = call.broadcast_shape(name)[0] > 1
    varies_over_batch = has_batch and call.arguments[name].stride(-4) != 0
    needs_gradient = name == call.bias and call.needed is not None and call.needed[3]
    return (name in call.mapped) == varies_over_batch and (has_batch or not needs_gradient)


def _joined(call: _Mapped, op: Any) -> tuple[Any, Any]:
    batch = call.sample_shape("query")[0]

    def join(name: str, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if name in _BROADCAST_RANKS:
            shape = call.broadcast_shape(name)
            return call.stacked(name).reshape(call.samples, *shape).expand(-1, batch, *shape[1:]).flatten(0, 1)
        if len(call.sample_shape(name)) < 2:  # The seed and the offset, which mean nothing without dropout.
            return argument[0] if name in call.mapped else argument
        return call.stacked(name).flatten(0, 1)

    results = list(op(*(join(name, argument) for name, argument in call.arguments.items())))
    dims = [None if result is None or result.dim() < 2 else 0 for result in results]
    results = [r if dim is None else r.unflatten(0, (call.samples, batch)) for r, dim in zip(results, dims)]
    if call.needed is not None and results[3] is not None:
        results[3] = results[3].reshape(call.samples, *call.sample_shape(call.bias))
    if call.needed is not None and call.arguments.get("sinks") is not None:
        sums = results[4].sum_to_size(call.samples, *call.broadcast_shape("sinks"))
        results[4] = sums.reshape(call.samples, *call.sample_shape("sinks"))
    return tuple(results), tuple(dims)


def _rule(op: Any, info: Any, in_dims: Sequence[Any], *arguments: Any, **options: Any) -> Any:
    call, run = _Mapped(op, info, in_dims, arguments), functools.partial(op, **options)
    # A mapped tensor hides from the shim that it needs a gradient, and so that the logsumexp is worth keeping.
    if op is _FORWARD and torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
        call.arguments["compute_log_sumexp"] = True
    draws = call.needed is None and bool(call.arguments.get("dropout_p"))
    if draws and info.randomness == "error":
        raise RuntimeError("sdpa_memeff: attention with dropout under vmap needs randomness='different' or 'same'")
    if _can_join_batch(call):
        return _joined(call, run)
    return call.one_by_one(run, same_dropout=draws and info.randomness == "same")


def _dropout_uniforms(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    return _Mapped(ops.dropout_uniforms.default, info, in_dims, arguments).one_by_one(ops.dropout_uniforms)


def _pack_mask(info: Any, in_dims: Sequence[int], mask: Tensor) -> Any:
    return ops.pack_mask(mask.movedim(in_dims[0], 0)), 0


def _map_dropout(op: Any, query: Tensor, *rest: Any, **options: Any) -> Any:
    """A rule only sees calls with a mapped argument, but the samples' dropout may have to differ without one."""
    level: Any = retrieve_current_functorch_interpreter()
    call = Call.of(op.overloadpacket, (query, *rest))
    draws = call.dropout_p and (op is not _FORWARD or _is_ours(call))
    with torch._C._ExcludeDispatchKeyGuard(_VMAP_MODE):
        if draws and torch._C._functorch.maybe_get_level(query) != level.level():
            query = torch._C._functorch._add_batch_dim(query.expand(level.batch_size(), *query.shape), 0, level.level())
        return op(query, *rest, **options)


def register(library: torch.library.Library) -> None:
    for op in (ops.attention.default, ops.attention_backward.default):
        torch.library.register_vmap(op, functools.partial(_rule, op), lib=library)
    library.impl("attention", functools.partial(_map_dropout, ops.attention.default), "FuncTorchVmapMode")
    torch.library.register_vmap(ops.dropout_uniforms.default, _dropout_uniforms, lib=library)
    torch.library.register_vmap(ops.pack_mask.default, _pack_mask, lib=library)


# --- PyTorch's ops. Its forward rule copies masks and before torch 2.14 mishandles shared ones, and it has no backward
# rule. Ours stay registered, because removing a kernel frees it under any thread that is running it.


def _is_ours(call: Call) -> bool:
    """A call that the shim took just before disable() may be one that PyTorch's rule does not expect."""
    if ops.is_enabled():
        return True
    mask, query = call.attn_bias, call.query
    return mask is not None and (mask.dtype != query.dtype or mask.shape != (*query.shape[:3], call.key.size(2)))


def _route(op: Any, stock: Callable[..., Any], keys: Any, *arguments: Any, **options: Any) -> Any:
    if not _is_ours(Call.of(op.overloadpacket, arguments)):
        return stock(keys, *arguments, **options)
    level: Any = retrieve_current_functorch_interpreter()
    return custom_function_call_vmap_helper(level, functools.partial(_rule, op), op, *arguments, **options)


def _register_aten_rules(_: Any) -> None:
    with overriding_quietly():
        for op in (_FORWARD, _BACKWARD):
            route = functools.partial(_route, op, torch.library.get_kernel(op, "FuncTorchBatched").call_boxed)
            _aten_rules.impl(op, route, "FuncTorchBatched", with_keyset=True, allow_override=True)
        _aten_rules.impl(_FORWARD, functools.partial(_map_dropout, _FORWARD), "FuncTorchVmapMode")


ATEN_RULES = Patch("torch._ops", _register_aten_rules)
