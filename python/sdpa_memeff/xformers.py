"""The part of `xformers.ops` that most scripts use, so that they move over by changing an import."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdpa_memeff import masks
from sdpa_memeff._attention import attention

__all__ = ["BlockDiagonalMask", "LowerTriangularMask", "memory_efficient_attention"]


class LowerTriangularMask(masks.StructuredMask):
    """Causal, with the diagonal starting at the first key."""

    def __init__(self) -> None:
        super().__init__(None, 0)


class BlockDiagonalMask(masks.StructuredMask):
    """Sequences laid end to end, each attending to itself."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> "BlockDiagonalMask":
        return cls(_blocks=masks.block_diagonal(q_seqlen, kv_seqlen, device=device)._blocks)

    def make_causal(self) -> "BlockDiagonalMask":
        """The same blocks, each of them causal."""
        return BlockDiagonalMask(_after=0, _blocks=self._blocks)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | masks.StructuredMask | None = None,
    p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attention on [batch, length, heads, dim] or [batch, length, dim], with dropout `p`.

    A tensor `attn_bias` is additive: [batch, heads, queries, keys], or [batch, queries, keys] beside 3-D inputs.
    """
    if not query.dim() == key.dim() == value.dim() or query.dim() not in (3, 4):
        raise ValueError(
            "query, key and value must all be [batch, length, heads, dim] or all be [batch, length, dim], but are "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    if query.dim() == 3:
        if isinstance(attn_bias, Tensor) and attn_bias.dim() == 3:
            attn_bias = attn_bias[:, None]
        query, key, value = (t.unsqueeze(2) for t in (query, key, value))
        return memory_efficient_attention(query, key, value, attn_bias, p, scale).squeeze(2)
    mask, bias = (None, attn_bias) if isinstance(attn_bias, Tensor) else (attn_bias, None)
    query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    return attention(query, key, value, mask=mask, bias=bias, dropout_p=p, scale=scale).transpose(1, 2)
