"""The functions of the flash-attn package, so that its scripts move over by changing an import.

Tensors are [batch, length, heads, dim], or [tokens, heads, dim] in the varlen functions. The diagonal of `causal`,
`window_size` and `alibi_slopes` ends at each sequence's last key.
"""

from typing import Any

from torch import Tensor

from sdpa_memeff import _kv_cache
from sdpa_memeff._attention import attend
from sdpa_memeff._structure import MAX_LENGTH, Blocks, Structure

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]
_BATCHED = "batch", "length", "heads", "dim"
_PACKED = "tokens", "heads", "dim"
_PAGED = "pages", "page_size", "heads", "dim"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch. K and V may have fewer heads than Q.

    `window_size` counts the keys before and after the diagonal, and -1 is all of them. `return_attn_probs` gives
    (out, logsumexp, an empty tensor), and cannot go with dropout.
    """
    _check_layout(_BATCHED, q=q, k=k, v=v)
    if not q.size(0) == k.size(0) == v.size(0):
        raise ValueError(f"q, k and v must have one batch size, but have {q.size(0)}, {k.size(0)} and {v.size(0)}")
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _with_probs(_attend(q, k, v, _band(causal, window_size), return_attn_probs, **options))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv of [batch, length, 2, heads, dim]."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbind("kv", kv, _BATCHED)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv of [batch, length, 3, heads, dim]."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbind("qkv", qkv, _BATCHED)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences laid end to end, between int32 offsets of [sequences + 1].

    With `block_table`, k and v are [pages, page_size, heads, dim], and there is no backward pass.
    """
    _check_layout(_PACKED, q=q)
    _check_layout(_PACKED if block_table is None else _PAGED, k=k, v=v)
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    max_queries, max_keys = _bound(max_seqlen_q), _bound(max_seqlen_k)
    if block_table is None:
        mask = _band(causal, window_size, (Blocks(cu_seqlens_q, max_queries), Blocks(cu_seqlens_k, max_keys)))
        return _with_probs(_attend(q, k, v, mask, return_attn_probs, unverified=True, **options))
    options.update(query_starts=cu_seqlens_q, max_queries=max_queries, unverified=True)
    options.update(block_table=block_table, key_counts=cu_seqlens_k.diff())
    results = _attend(q.unsqueeze(0), k, v, _band(causal, window_size), return_attn_probs, **options)
    return _with_probs([result.squeeze(0) for result in results])


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv of [tokens, 2, heads, dim]."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbind("kv", kv, _PACKED)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv of [tokens, 3, heads, dim]."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbind("qkv", qkv, _PACKED)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over the first `cache_seqlens` keys of each sequence, after `k` and `v` have been appended in place.

    The caches are [batch, length, heads, dim], of which `cache_batch_idx` may choose the samples. With `block_table`
    they are [pages, page_size, heads, dim]. There is no backward pass.
    """
    for name, given in (("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin), ("cache_leftpad", cache_leftpad)):
        if given is not None:
            raise NotImplementedError(f"sdpa_memeff.flash_attn does not implement {name}")
    if num_splits != 0:
        raise NotImplementedError(
            "sdpa_memeff.flash_attn does not implement num_splits; for results that do not depend on the batch, use "
            "sdpa_memeff.batch_invariant()"
        )
    _check_layout(_BATCHED, q=q)
    _check_layout(_BATCHED if block_table is None else _PAGED, k_cache=k_cache, v_cache=v_cache)
    mask, options = _band(causal, window_size), _options(0.0, softmax_scale, softcap, alibi_slopes)
    table = _kv_cache.table_of(q.size(0), k_cache, cache_batch_idx, block_table)
    counts = _kv_cache.counts_of(cache_seqlens, table, k_cache)
    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("to append to the cache, pass all of k, v and cache_seqlens")
        counts = _kv_cache.append(k_cache, v_cache, k, v, table, counts)
    results = _attend(q, k_cache, v_cache, mask, return_softmax_lse, block_table=table, key_counts=counts, **options)
    return tuple(results) if return_softmax_lse else results[0]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Structure, wants_logsumexp: bool, **options: Any) -> list[Tensor]:
    """`attend` for tensors whose heads lie inside their rows. `options` go to the op by their names."""
    q, k, v = q.transpose(-2, -3), k.transpose(-2, -3), v.transpose(-2, -3)
    results = attend(q, k, v, mask, None, False, options, wants_logsumexp)
    return [results[0].transpose(-2, -3), *results[1:]]


def _band(causal: bool, window_size: _Window, blocks: tuple[Blocks, Blocks] | None = None) -> Structure:
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), but is {window_size}")
    before, after = (None if reach < 0 else min(reach, 2 * MAX_LENGTH) for reach in window_size)
    return Structure(before, 0 if causal else after, True, blocks)


def _options(
    dropout_p: float,
    scale: float | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> dict[str, Any]:
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError("sdpa_memeff.flash_attn does not implement return_attn_probs beside dropout")
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": True}
    if not softcap <= 0:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if deterministic:
        options["deterministic"] = True
    return options


def _bound(longest: int | Tensor) -> int | None:
    """The kernels can do without one, so a tensor is not worth waiting for."""
    return None if isinstance(longest, Tensor) else longest


def _with_probs(results: list[Tensor]) -> Any:
    """Without dropout, flash-attn's probabilities are an empty tensor."""
    return results[0] if len(results) == 1 else (*results, results[0].new_empty(0))


def _check_layout(layout: tuple[str, ...], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != len(layout):
            raise ValueError(f"{name} must be [{', '.join(layout)}], but is {list(tensor.shape)}")


def _unbind(name: str, packed: Tensor, layout: tuple[str, ...]) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    if packed.dim() != len(layout) + 1 or packed.size(-3) != len(name):
        raise ValueError(
            f"{name} must be [{', '.join(layout[:-2])}, {len(name)}, heads, dim], but is {list(packed.shape)}"
        )
    return packed.unbind(-3)
