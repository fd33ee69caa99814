"""Importing this module registers `attn_implementation="sdpa_memeff"` with Hugging Face transformers.

Its own "sdpa" copies grouped K/V heads whenever there is a mask, and writes a position bias and a mask into one
tensor of full size. This implementation hands all of them to the kernels as they are.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._attention import attention
from sdpa_memeff._compile import autocast

try:
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
except ImportError as error:
    raise ImportError("sdpa_memeff.transformers needs transformers: pip install 'transformers>=5.17'") from error

__all__: list[str] = []

# Arguments that change the result and are not also expressed in the mask.
_UNSUPPORTED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "block_indices": "blocks of keys chosen by index",
}


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, length, dim] in, [batch, length, heads, dim] out, and no attention weights."""
    for name, feature in _UNSUPPORTED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(f'this model uses {feature}, which attn_implementation="sdpa_memeff" lacks')

    # transformers leaves out a mask that is merely causal. A single query is then the newest, and sees the whole cache.
    causal = False
    if attention_mask is None and query.size(2) > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal

    mask, bias = attention_mask, position_bias
    if mask is not None and mask.dtype != torch.bool:
        bias = mask if bias is None else bias + mask
        mask = None
    bias = autocast(bias)  # As SDPA would. `attention` keeps an fp32 bias, which only the portable kernels read.
    out = attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout, is_causal=causal, scale=scaling)
    return out.transpose(1, 2).contiguous(), None


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """Gemma 4 drops queries before its layers that share K and V, after which only a mask says where they stand. It
    refrains from that without a mask only for an implementation whose name is exactly "sdpa"."""
    if getattr(kwargs.get("config"), "num_kv_shared_layers", 0):
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(*args, **kwargs)


AttentionInterface.register("sdpa_memeff", _forward)
AttentionMaskInterface.register("sdpa_memeff", _mask)
