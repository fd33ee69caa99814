"""The part of `xformers.ops` that most scripts use, so that they move over by changing an import."""

import itertools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, unbind

from sdpa_memeff import masks
from sdpa_memeff._attention import attention
from sdpa_memeff._structure import Device, count

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "ops",
    "scaled_index_add",
    "unbind",
]

# xformers spreads these names over xformers.ops, xformers.ops.fmha and xformers.ops.fmha.attn_bias.
ops = fmha = attn_bias = sys.modules[__name__]

AttentionBias = masks.StructuredMask
MemoryEfficientAttentionCutlassOp = MemoryEfficientAttentionFlashAttentionOp = None  # Values for `op`.


class LowerTriangularMask(AttentionBias):
    """Causal, with the diagonal starting at the first key."""

    def __init__(self, device: Device = None) -> None:
        super().__init__(None, 0)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the diagonal ending at the last key."""

    def __init__(self) -> None:
        super().__init__(None, 0, True)

    def make_local_attention(self, window_size: int) -> AttentionBias:
        """Each query sees only the last `window_size` of those keys."""
        return masks.sliding_window(_keys_before(window_size), bottom_right=True)


class LocalAttentionFromBottomRightMask(AttentionBias):
    """A window on both sides of the diagonal that ends at the last key."""

    def __init__(self, window_left: int, window_right: int) -> None:
        super().__init__(count("window_left", window_left), count("window_right", window_right), True)


class BlockDiagonalMask(AttentionBias):
    """Sequences laid end to end, each attending to itself."""

    _band: tuple[int | None, int | None, bool] = None, None, False  # Of the masks that this class makes.
    _seqlens: tuple[list[int], list[int]] | None = None  # Of the queries and the keys, so that `split` never waits.
    _batch_sizes: Sequence[int] | None = None  # How many sequences `split` stacks into each tensor. Scripts set it.

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> "BlockDiagonalMask":
        mask = cls(*cls._band, masks.block_diagonal(q_seqlen, kv_seqlen, device=device)._blocks)
        mask._seqlens = list(q_seqlen), list(q_seqlen if kv_seqlen is None else kv_seqlen)
        return mask

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Lays the samples of tensors of [batch, length, ...] end to end, as [1, tokens, ...]."""
        packed = torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)
        mask = cls.from_seqlens([t.size(1) for t in tensors for _ in range(t.size(0))], device=packed.device)
        mask._batch_sizes = [tensor.size(0) for tensor in tensors]
        return mask, packed

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self._seqlens_of(0) != self._seqlens_of(1):
            raise ValueError("the queries and the keys have different lengths; use split_queries or split_kv")
        return self.split_queries(tensor)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self._split(tensor, self._seqlens_of(0))

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self._split(tensor, self._seqlens_of(1))

    def make_causal(self) -> "BlockDiagonalMask":
        """The same blocks, each of them causal."""
        return self._with_band(BlockDiagonalCausalMask, None)

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        """The same, with each diagonal ending at its block's last key."""
        return self._with_band(BlockDiagonalCausalFromBottomRightMask, None)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        """Causal blocks, in which each query sees only the last `window_size` keys."""
        return self._with_band(BlockDiagonalCausalMask, _keys_before(window_size))

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        return self._with_band(BlockDiagonalCausalFromBottomRightMask, _keys_before(window_size))

    def _with_band(self, kind: type["BlockDiagonalMask"], before: int | None) -> "BlockDiagonalMask":
        mask = kind(before, kind._band[1], kind._band[2], self._blocks)
        mask._seqlens, mask._batch_sizes = self._seqlens, self._batch_sizes
        return mask

    def _seqlens_of(self, side: int) -> list[int]:
        assert self._blocks is not None
        return self._seqlens[side] if self._seqlens else self._blocks[side].starts.diff().tolist()  # An old pickle.

    def _split(self, tensor: Tensor, lengths: list[int]) -> list[Tensor]:
        if tensor.shape[:2] != (1, sum(lengths)):
            raise ValueError(f"the tensor to split must be [1, {sum(lengths)}, ...], but is {list(tensor.shape)}")
        starts = [0, *itertools.accumulate(self._batch_sizes or [1] * len(lengths))]
        batches = [lengths[first:end] for first, end in itertools.pairwise(starts)]
        if starts[-1] != len(lengths) or any(len(set(batch)) > 1 for batch in batches):
            raise ValueError(f"sequences of lengths {lengths} do not stack into batches of {self._batch_sizes}")
        parts = tensor[0].split([sum(batch) for batch in batches])
        return [part.unflatten(0, (len(batch), max(batch, default=0))) for part, batch in zip(parts, batches)]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _band = None, 0, False


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _band = None, 0, True


def _keys_before(window_size: int) -> int:
    if count("window_size", window_size) == 0:
        raise ValueError("window_size counts the query's own key, so it must be at least 1")
    return window_size - 1


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
) -> Tensor:
    """Attention on [batch, length, heads, dim], [batch, length, dim] or [batch, length, groups, heads, dim].

    A tensor `attn_bias` is additive, and has the queries and the keys as its last two dimensions: [batch, heads,
    queries, keys] for the first layout. `p` is the dropout. `op` chooses among xformers' kernels, so it has no effect.
    """
    if not query.dim() == key.dim() == value.dim() or query.dim() not in (3, 4, 5):
        raise ValueError(
            "query, key and value must all be [batch, length, heads, dim], with or without the heads or with groups "
            f"before them, but are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    if query.dim() == 3:
        if isinstance(attn_bias, Tensor) and attn_bias.dim() == 3:
            attn_bias = attn_bias[:, None]
        query, key, value = (t.unsqueeze(2) for t in (query, key, value))
        return memory_efficient_attention(query, key, value, attn_bias, p, scale).squeeze(2)
    if query.dim() == 5:
        heads = query.shape[2:4]
        if isinstance(attn_bias, Tensor) and attn_bias.dim() > 2:
            attn_bias = attn_bias.expand(*attn_bias.shape[:-4], *heads, -1, -1).flatten(-4, -3)
        key, value = (t.expand(-1, -1, *heads, -1) for t in (key, value))
        # Each group's one head of K and V comes expanded. Its copies matter only to a gradient.
        if all(t.stride(3) == 0 and not t.requires_grad for t in (key, value)):
            key, value = key[:, :, :, :1], value[:, :, :, :1]
        query, key, value = (t.flatten(2, 3) for t in (query, key, value))
        return memory_efficient_attention(query, key, value, attn_bias, p, scale).unflatten(2, heads)
    mask, bias = (None, attn_bias) if isinstance(attn_bias, Tensor) else (attn_bias, None)
    query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    return attention(query, key, value, mask=mask, bias=bias, dropout_p=p, scale=scale).transpose(1, 2)


# DINOv2 imports these two together with `fmha`.


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and laid end to end."""
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """input[index] += alpha * scaling * source, in place."""
    return input.index_add_(0, index, (source if scaling is None else scaling * source).to(input.dtype), alpha=alpha)
