"""`attention`, and mask objects in F.scaled_dot_product_attention: both are calls of sdpa_memeff::attend."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_memeff import _devices, _library
from sdpa_memeff._ops import ops, unobserved
from sdpa_memeff._structure import Structure

Mask = Tensor | Structure | None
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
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
        softcap: Each scaled score s becomes softcap * tanh(s / softcap), before the bias is added.
        alibi_slopes: [heads] or [..., heads]. Adds -slope * |i + keys - queries - j| to query i's score of key j.
        sinks: [heads], and may need a gradient. The score of one more key, which every query sees and whose value is 0.
        return_logsumexp: Also return the natural logsumexp of each row's scores and sink before dropout, as fp32
            [..., heads, queries]. Gradients flow through it. It is -inf for a row that sees neither.
    """
    if not query.dim() == key.dim() == value.dim() >= 2:
        raise ValueError(
            "query, key and value must have the same number of dimensions, at least 2, but have "
            f"{query.dim()}, {key.dim()} and {value.dim()}"
        )
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": query.dim() > 2}
    for name, given in (("softcap", softcap), ("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if given is not None:
            options[name] = given
    has_sample_slopes = isinstance(alibi_slopes, Tensor) and alibi_slopes.dim() > 1
    if has_sample_slopes and isinstance(mask, Structure) and (mask._blocks is not None or mask._pending):
        # Beside offsets, the op would read a row of slopes as a sequence's, and not as a sample's.
        mask = Structure._intersection([mask], (query.size(-2), key.size(-2)), query.device, as_ranges=True)
    results = attend(query, key, value, mask, bias, is_causal, options, return_logsumexp)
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
    keeps_structure = not must_materialize(query, dropout_p)
    # A checkpoint's recomputation follows its forward pass. A materialized call works without the library.
    if dropout_p and not torch.compiler.is_compiling() and _library.load() is None:
        keeps_structure = unobserved(ops.keeps_structure, query, key, keeps_structure)
    if not keeps_structure:
        dense = attn_mask.materialize(query.size(-2), key.size(-2), query.device)
        return F.scaled_dot_product_attention(query, key, value, dense, dropout_p, scale=scale, enable_gqa=enable_gqa)
    options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
    return attend(query, key, value, attn_mask, None, False, options)[0]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    bias: Tensor | None,
    is_causal: bool,
    options: dict[str, Any],
    wants_logsumexp: bool = False,
) -> list[Tensor]:
    """Returns [out] or [out, logsumexp]. `options` go to the op by their names."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        _library.require()
    structure, dense = separate(mask, is_causal)
    _check_types(dense, bias, options)
    on_pytorch = not _devices.has_kernels(query.device)
    for observer in observers if is_eager and not on_pytorch else ():
        observer(query, key, value, mask, bias, is_causal, options)
    visibility = structure._op_arguments(query, key, bias is not None, "alibi_slopes" in options)
    dense = visibility.pop("mask", dense)
    return torch.ops.sdpa_memeff.attend.default(
        query, key, value, dense, bias, **visibility, **options, wants_logsumexp=wants_logsumexp, on_pytorch=on_pytorch
    )


def must_materialize(query: Tensor, dropout_p: float) -> bool:
    """Whether a mask object's call is left to PyTorch, so that float64 and the math backend can serve as checks.

    A graph minds the flags only for dropout, which has to be an eager call's in case that recomputes it.
    """
    if query.dtype == torch.float64:
        return True
    return (bool(dropout_p) or not torch.compiler.is_compiling()) and not _devices.efficient_is_switched_on()


def separate(mask: Mask, is_causal: bool) -> tuple[Structure, Tensor | None]:
    """The mask object, and the plain tensor."""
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


def _check_types(mask: Tensor | None, bias: Tensor | None, options: dict[str, Any]) -> None:
    """The op checks the rest."""
    _refuse_causal_bias(bias)
    if mask is not None and not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor or a mask object, not {found}; additive values go in bias")
    if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point()):
        found = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"bias must be a floating-point tensor, not {found}")
    for name in ("alibi_slopes", "sinks"):
        if name in options and not isinstance(options[name], Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(options[name]).__name__}")
    for name in ("dropout_p", "scale", "softcap"):
        if not isinstance(number := options.get(name), Tensor):
            continue
        # The op takes a tensor's value for a number, which would cut it from the graph.
        if (number.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(number).tangent is not None:
            advice = "; to learn it, multiply the query by it and pass scale=1.0" if name == "scale" else ""
            raise TypeError(f"{name} must be a number, not a tensor that needs a derivative{advice}")
