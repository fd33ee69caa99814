"""`attention`, and mask objects in F.scaled_dot_product_attention: both are calls of the private attention op."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_memeff import _devices, _fallback, _library
from sdpa_memeff._structure import Structure

Mask = Tensor | Structure | None
_Options = tuple[Callable[..., Any], float, float | None]  # The op or what stands in for it, dropout_p and scale.
_NO_STRUCTURE, _CAUSAL = Structure(), Structure(None, 0)

# The private op does not pass through the shim, so a recording listens here too.
observers: list[Callable[..., None]] = []


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    return_logsumexp: Literal[False] = False,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    return_logsumexp: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    return_logsumexp: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention on our kernels, whether or not the backend is enabled. On a device that lacks them, on PyTorch's.

    Args:
        query: [..., heads, queries, head_dim].
        key: [..., key_heads, keys, head_dim], where key_heads divides heads.
        value: [..., key_heads, keys, value_dim].
        mask: A bool tensor that is True where a query sees a key, or an object from `sdpa_memeff.masks`.
        bias: Added to the scaled scores, and may need a gradient. A mask and a bias each broadcast to
            [..., heads, queries, keys] on their own, and are never combined in memory.
        is_causal: Also hide the keys after each query's position.
        return_logsumexp: Also return the natural logsumexp of each row's scores before dropout, as fp32
            [..., heads, queries]. Gradients flow through it. It is -inf for a row that sees no key.
    """
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):
        _refuse_derivatives(scale=scale, dropout_p=dropout_p)
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        _library.require()
    if not _devices.has_kernels(query.device):
        op: Callable[..., Any] = _fallback.attention
    else:
        op = torch.ops.sdpa_memeff.attention.default
        for observer in observers if is_eager else ():
            observer(query, key, value, mask, bias, dropout_p, is_causal, scale)
    structure, dense_mask = separate(mask, is_causal)
    check_arguments(query, key, value, structure, dense_mask, bias)
    if op is _fallback.attention and structure._blocks is not None:
        structure, dense_mask = _NO_STRUCTURE, structure.materialize(query.size(-2), key.size(-2), query.device)

    tensors = [query, key, value, dense_mask, _aligned(bias)]
    results = attend(tensors, structure, (op, dropout_p, scale), return_logsumexp)
    return (results[0], results[1]) if return_logsumexp else results[0]


def sdpa_with_structured_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Structure,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    separate(attn_mask, is_causal)
    if must_materialize(query):
        dense = attn_mask.materialize(query.size(-2), key.size(-2), query.device)
        return F.scaled_dot_product_attention(query, key, value, dense, dropout_p, scale=scale, enable_gqa=enable_gqa)
    return attention(*broadcast_heads(query, key, value, enable_gqa), mask=attn_mask, dropout_p=dropout_p, scale=scale)


def broadcast_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA broadcasts more than `attention` does: over missing dimensions, and over the heads of each input."""
    if not torch.compiler.is_compiling() and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return query, key, value  # Only to save time. In a graph, the comparison would leave guards.
    dims = max(query.dim(), key.dim(), value.dim())
    if dims <= 2 or min(query.dim(), key.dim(), value.dim()) < 2:
        return query, key, value
    query, key, value = (t if t.dim() == dims else t[(None,) * (dims - t.dim())] for t in (query, key, value))
    heads = query.size(-3)
    for name, own in (("key", key.size(-3)), ("value", value.size(-3))):
        if not enable_gqa and own != 1 and own != heads:
            if heads != 1:
                raise ValueError(f"query has {heads} heads and {name} has {own}, which needs enable_gqa=True")
            heads = own

    def with_all_heads(tensor: Tensor) -> Tensor:
        own = tensor.size(-3)
        if own == 1 and heads != 1:
            return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
        return tensor.repeat_interleave(heads // own, -3) if 0 < own < heads and heads % own == 0 else tensor

    if key.size(-3) != value.size(-3):
        key, value = with_all_heads(key), with_all_heads(value)
    return with_all_heads(query), key, value


def must_materialize(query: Tensor) -> bool:
    """Whether a mask object's call is left to PyTorch, so that float64 and the math backend can serve as checks."""
    if query.dtype == torch.float64:
        return True
    return not torch.compiler.is_compiling() and not torch.backends.cuda.mem_efficient_sdp_enabled()  # Not traceable.


def separate(mask: Mask, is_causal: bool) -> tuple[Structure, Tensor | None]:
    """What hides keys by their position, and what hides them by a tensor."""
    if not isinstance(mask, Structure):
        _refuse_causal_bias(mask)
        return _CAUSAL if is_causal else _NO_STRUCTURE, mask
    if is_causal:
        raise ValueError("is_causal must be False beside a mask object, which says itself whether it is causal")
    return mask, None


def _refuse_causal_bias(mask: object) -> None:
    """PyTorch's mask object passes for a float tensor, of uninitialised memory. Its module is slow to import."""
    if type(mask).__name__ == "CausalBias":
        raise TypeError("PyTorch's CausalBias goes only to scaled_dot_product_attention; use sdpa_memeff.masks.causal")


def _refuse_derivatives(**numbers: object) -> None:
    """The op takes a tensor's value for a number, which would cut it from the graph."""
    for name, number in numbers.items():
        if not isinstance(number, Tensor):
            continue
        if (number.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(number).tangent is not None:
            advice = "; to learn it, multiply the query by it and pass scale=1.0" if name == "scale" else ""
            raise TypeError(f"{name} must be a number, not a tensor that needs a derivative{advice}")


def check_arguments(
    query: Tensor, key: Tensor, value: Tensor, structure: Structure, mask: Tensor | None, bias: Tensor | None
) -> None:
    """What must hold before the tensors can be brought to four dimensions. The op checks the rest."""
    dims = query.dim()
    if not dims == key.dim() == value.dim() >= 2:
        raise ValueError(
            "query, key and value must have the same number of dimensions, at least 2, but have "
            f"{dims}, {key.dim()} and {value.dim()}"
        )
    if structure._blocks is not None:
        structure._check_lengths(query.size(-2), key.size(-2))
    _refuse_causal_bias(bias)
    if mask is not None and not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor or a mask object, not {found}; additive values go in bias")
    if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point()):
        found = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"bias must be a floating-point tensor, not {found}")
    if bias is not None and structure._blocks is not None:
        raise ValueError("a block-diagonal mask object cannot go with a bias; pass what its materialize() returns")
    for name, tensor in (("mask", mask), ("bias", bias)):
        if tensor is not None and tensor.dim() > dims:
            raise ValueError(f"{name} has {tensor.dim()} dimensions, but query has only {dims}")


def _aligned(bias: Tensor | None) -> Tensor | None:
    """A bias of more than four dimensions waits until it has been taken apart."""
    return None if bias is None else torch.ops.sdpa_memeff.align_bias.default(bias)


def attend(tensors: list[Any], structure: Structure, options: _Options, want_lse: bool) -> list[Tensor]:
    """Brings [query, key, value, mask, bias] to the op's four dimensions. Returns [out] or [out, logsumexp]."""
    query, key, value, mask, bias = tensors
    dims = query.dim()
    if dims < 4:
        results = attend([query[None], key[None], value[None], mask, bias], structure, options, want_lse)
        return [result[0] for result in results]
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        query, key, value = (t.expand(*batch, -1, -1, -1) for t in (query, key, value))
    if dims > 4 and ((mask is None and bias is None) or query.shape[:2].numel() == 0):
        folded = [t.flatten(0, 1) for t in (query, key, value)]
        return [r.unflatten(0, query.shape[:2]) for r in attend([*folded, None, None], structure, options, want_lse)]
    if dims > 4:  # Folding two batch dimensions would write out a mask or a bias that only one of them shares.
        biases = _unbind(bias, query.size(0), dims, align=True)
        samples = zip(*(_unbind(t, query.size(0), dims) for t in (query, key, value, mask)), biases)
        return [torch.stack(parts) for parts in zip(*(attend([*s], structure, options, want_lse) for s in samples))]

    if structure._blocks is not None and query.size(0) > 0:
        return _attend_packed(query, key, value, structure, options, want_lse)
    out, logsumexp = _call_op((query, key, value, mask, bias), (None,) * 5, structure, options, want_lse)
    return [out, logsumexp[..., : query.size(2)]] if want_lse else [out]


def _call_op(
    tensors: tuple[Any, ...], packing: tuple[Any, ...], structure: Structure, options: _Options, want_lse: bool
) -> tuple[Tensor, Tensor]:
    """`_ops.Call` names the arguments."""
    band = structure._before, structure._after, structure._bottom_right
    op, dropout_p, scale = options
    return op(*tensors, *packing, *band, dropout_p, scale, wants_logsumexp=want_lse)[:2]


def _unbind(tensor: Tensor | None, count: int, dims: int, align: bool = False) -> list[Any]:
    if tensor is None or tensor.dim() < dims:
        return [tensor] * count
    if tensor.size(0) != 1 and tensor.size(0) != count:
        raise ValueError(f"a mask or bias of shape {list(tensor.shape)} does not broadcast to a batch of {count}")
    parts = [_aligned(part) if align else part for part in tensor.unbind()]
    return parts * count if tensor.size(0) == 1 else parts


def _attend_packed(
    query: Tensor, key: Tensor, value: Tensor, structure: Structure, options: _Options, want_lse: bool
) -> list[Tensor]:
    """Lays the samples end to end too, which copies nothing when there is one, or when tokens are outermost."""
    assert structure._blocks is not None
    (batch, _, queries, _), (query_blocks, key_blocks) = query.shape, structure._blocks
    packed = [t.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for t in (query, key, value)]
    starts = query_blocks.starts_on(query.device, batch), key_blocks.starts_on(query.device, batch)
    packing = *starts, None, query_blocks.longest, key_blocks.longest
    out, logsumexp = _call_op((*packed, None, None), packing, structure, options, want_lse)
    by_row = [out.squeeze(0).transpose(0, 1)]
    if want_lse:
        sequence, position = query_blocks.locate(query.device, batch)
        by_row.append(logsumexp[sequence, :, position])
    return [result.unflatten(0, (batch, queries)).transpose(1, 2) for result in by_row]
