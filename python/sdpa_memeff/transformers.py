"""Importing this module registers `attn_implementation="sdpa_memeff"` with Hugging Face transformers.

Its own "sdpa" copies grouped K/V heads whenever there is a mask, and writes a position bias and a mask into one
tensor of full size. This implementation hands all of them to the kernels as they are.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._attention import attention
from sdpa_memeff._torch.autocast import autocast

try:
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
except ImportError as error:
    raise ImportError("sdpa_memeff.transformers needs transformers: pip install 'transformers>=5.17'") from error

__all__: list[str] = []

# A model hands its attention function its own options, and whatever else its forward() did not name. These do not
# change the result, in transformers' "eager" implementation either. Any other might, so it is refused.
_HARMLESS = frozenset(
    {
        # For flash attention, which takes no mask. The mask says the same.
        *("sliding_window", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        *("seq_idx", "deterministic"),
        # What the model returns.
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
        *("return_shared_kv_states", "return_dict_in_generate"),
        # For the loss.
        *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
        # The cache, which the model has already read K and V from.
        *("use_cache", "cache", "cache_params", "cache_position", "past_key_values", "next_sequence_length"),
        # Inputs of the model's other parts.
        *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "position_embeddings"),
        *("decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids", "decoder_attention_mask"),
        *("encoder_outputs", "mm_encoder_outputs", "generation_step", "generation_steps"),
        *("grid_thw", "image_sizes", "image_attention_mask", "cross_attention_gate"),
    }
)
_FEATURES = {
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
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, length, dim] in, [batch, length, heads, dim] out, and no attention weights."""
    for name, argument in kwargs.items():
        if argument is not None and name not in _HARMLESS:
            feature = _FEATURES.get(name, f"the argument {name!r}")
            raise NotImplementedError(f'this model uses {feature}, which attn_implementation="sdpa_memeff" lacks')

    # transformers leaves out a mask that is merely causal. A single query is then the newest, and sees the whole cache.
    causal = False
    if attention_mask is None and query.size(2) > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal

    mask, bias = attention_mask, position_bias
    if mask is not None and mask.dtype != torch.bool:
        bias = mask if bias is None else bias + mask
        mask = None
    if indices is not None:
        chosen = _chosen_keys(indices, query, key.size(2))
        mask = chosen if mask is None else mask & chosen
    bias = autocast(bias)  # As SDPA would. `attention` keeps an fp32 bias, which only the portable kernels read.
    out = attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout, is_causal=causal, scale=scaling)
    return out.transpose(1, 2).contiguous(), None


def _chosen_keys(indices: Tensor, query: Tensor, keys: int) -> Tensor:
    """The mask of a sparse model's top-k choice. Some versions of transformers put it in their own mask, and some
    do so only for the implementations that they know. An index that names no key fills an unused place."""
    if indices.dim() not in (3, 4) or indices.size(-2) != query.size(2) or indices.is_floating_point():
        raise ValueError(
            f"indices must be integers, [batch, queries, k] or [batch, heads, queries, k], but are {indices.dtype} "
            f"{list(indices.shape)} beside a query of {list(query.shape)}"
        )
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros((*places.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, places, True)[..., :keys]
    return chosen[:, None] if indices.dim() == 3 else chosen


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """Gemma 4 drops queries before its layers that share K and V, after which only a mask says where they stand. It
    refrains from that without a mask only for an implementation whose name is exactly "sdpa"."""
    if getattr(kwargs.get("config"), "num_kv_shared_layers", 0):
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(*args, **kwargs)


AttentionInterface.register("sdpa_memeff", _forward)
AttentionMaskInterface.register("sdpa_memeff", _mask)
