"""The attention function that models call."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from sdpa_memeff import masks
from sdpa_memeff._attention import attention
from sdpa_memeff._torch.autocast import autocast
from sdpa_memeff._transformers import batching, is_exporting_to_onnx
from sdpa_memeff._transformers.lazy_mask import LazyMask, Visible, intersect
from sdpa_memeff._transformers.masking import document_ids
from sdpa_memeff.masks import StructuredMask

# A model hands its attention function its own options, and whatever else its forward() did not name. These do not
# change the result, in transformers' "eager" implementation either. Any other might, so it is refused.
_HARMLESS = frozenset(
    {
        # For flash attention, which takes no mask. The mask or the offsets say the same.
        *("sliding_window", "position_ids", "max_length_q", "max_length_k", "seq_idx", "deterministic"),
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
Offsets = tuple[Any, Any]  # Of the queries and of the keys: two tensors, or None and None.
_totals = WeakIdKeyDictionary()  # Where each tensor of offsets was found to end.


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, length, dim] in, [batch, length, heads, dim] out, and no attention weights."""
    options = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": sinks if s_aux is None else s_aux}
    if kwargs.get("write_index") is not None:
        tensor_mask = attention_mask if isinstance(attention_mask, Tensor) else None
        others = {"position_bias": position_bias, "indices": indices, "block_indices": block_indices}
        _refuse(kwargs | others | {"attention_mask": tensor_mask}, batching.ARGUMENTS)
        out = batching.attend_to_cache(module, query, key, value, cu_seq_lens_q, cu_seq_lens_k, options, kwargs)
        return out.transpose(1, 2).contiguous(), None
    _refuse(kwargs)

    offsets = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
    causal = _is_causal(module, is_causal)
    mask, bias = _visibility(query, key, attention_mask, causal, offsets, kwargs.get("position_ids"))
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if indices is not None:
        mask = intersect(mask, _chosen_keys(indices, query, key.size(2)))
    if block_indices is not None:
        mask = intersect(mask, _chosen_blocks(module, block_indices, query, key.size(2), attention_mask))
    bias = autocast(bias)  # As SDPA would.
    out = (_in_plain_ops if is_exporting_to_onnx() else _on_kernels)(query, key, value, mask, bias, **options)
    return out.transpose(1, 2).contiguous(), None


def _refuse(arguments: dict[str, Any], known: tuple[str, ...] = ()) -> None:
    for name, argument in arguments.items():
        if argument is not None and name not in _HARMLESS and name not in known:
            raise NotImplementedError(
                f'this model uses the argument {name!r}, which attn_implementation="sdpa_memeff" lacks'
                f'{" in continuous batching" if known else ""}; use "sdpa" or "eager"'
            )


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """A layer that says nothing is causal for "sdpa". In transformers' own models it is an encoder's, for "eager"."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    return not type(module).__module__.startswith("transformers.") if is_causal is None else is_causal


def _visibility(
    query: Tensor, key: Tensor, given: Any, causal: bool, offsets: Offsets, position_ids: Tensor | None
) -> tuple[Visible, Tensor | None]:
    """The mask and the bias that the model's mask comes to, within its packed documents."""
    if given is None and offsets[0] is not None:
        return _sequences(query, key, offsets, causal), None
    if given is None:  # A single query is the newest, and sees the whole cache.
        return masks.causal() if causal and query.size(2) > 1 else None, None
    if not isinstance(given, LazyMask):  # A tensor says all, as it does for "eager".
        return (given, None) if given.dtype == torch.bool else (None, given)
    if not given.describes(query, key):
        return None, given.tensor()
    if offsets[0] is not None and causal and query.size(2) == key.size(2):  # Also with padding after the last offset.
        return given.within(offsets[0], lambda: _documents(query, offsets[0])), None
    if offsets[0] is not None:
        return given.within(offsets[0], lambda: _sequences(query, key, offsets)), None
    if given.may_be_packed and position_ids is not None:  # Some models do not show them to their mask.
        return given.within(position_ids, lambda: _positioned_documents(query, position_ids)), None
    return given.visible, None


def _positioned_documents(query: Tensor, position_ids: Tensor) -> StructuredMask | None:
    ids = document_ids(position_ids, query.size(0), query.size(2))
    return None if ids is None else masks.documents(ids)


def _documents(query: Tensor, offsets: Tensor, causal: bool = False) -> StructuredMask:
    """The offsets count through all samples of the batch."""
    tokens = torch.arange(query.size(0) * query.size(2), device=query.device).view(query.size(0), -1)
    return masks.documents(torch.searchsorted(offsets.to(tokens), tokens, right=True), causal=causal)


def _sequences(query: Tensor, key: Tensor, offsets: Offsets, causal: bool = False) -> StructuredMask:
    batch, queries, keys = query.size(0), query.size(2), key.size(2)
    _check_total("cu_seq_lens_q", offsets[0], batch * queries)
    _check_total("cu_seq_lens_k", offsets[1], batch * keys)
    if batch == 1:
        return masks.from_offsets(*offsets, causal=causal, bottom_right=causal)
    if queries != keys:
        raise ValueError(f"cu_seq_lens for {queries} queries and {keys} keys need a batch of 1, not of {batch}")
    return _documents(query, offsets[0], causal)


def _check_total(name: str, offsets: Tensor, tokens: int) -> None:
    """A model may pass the offsets of its text on to other parts, such as a vision tower. Only the first layer that
    gets them waits for the device."""
    if is_tracing(offsets) or _totals.get(offsets) == tokens:
        return
    if (total := int(offsets[-1])) != tokens:
        raise ValueError(
            f"{name} ends at {total}, but this layer has {tokens} tokens; count padding as a sequence, or leave the "
            "offsets out and let position_ids mark the documents"
        )
    _totals[offsets] = tokens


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


def _chosen_blocks(module: Any, indices: Tensor, query: Tensor, keys: int, mask: Any) -> Tensor:
    """The same for blocks of keys, which MiniMax-M3 chooses for each K/V head."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or mask is None:
        raise NotImplementedError(
            "this model uses blocks of keys chosen by index, but gives no block size or no mask for the keys within "
            'them; use "sdpa" or "eager"'
        )
    blocks = _chosen_keys(indices, query, -(-keys // size))
    return blocks.repeat_interleave(query.size(1) // blocks.size(1), 1).repeat_interleave(size, -1)[..., :keys]


def _on_kernels(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Tensor | None, sinks: Any, **options: Any
) -> Tensor:
    if sinks is None or sinks.dim() == 1:
        return attention(query, key, value, mask=mask, bias=bias, sinks=sinks, **options)
    # A sink for each row, [batch, heads, queries, 1].
    out, logsumexp = attention(query, key, value, mask=mask, bias=bias, return_logsumexp=True, **options)
    return (out * (logsumexp[..., None] - sinks).sigmoid()).to(out.dtype)


def _in_plain_ops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    bias: Tensor | None,
    dropout_p: Any,
    scale: Any,
    softcap: Any,
    sinks: Any,
) -> Tensor:
    """What "eager" computes, for ONNX, which has no op of ours."""
    key, value = (tensor.repeat_interleave(int(query.size(1) // key.size(1)), 1) for tensor in (key, value))
    scores = query @ key.transpose(2, 3) * (query.size(3) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias
    if isinstance(mask, StructuredMask):
        mask = mask.materialize(query.size(2), key.size(2), query.device)
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.dim() == 1 else sinks
        scores = torch.cat([scores, sinks.to(scores.dtype).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.size(2)].to(value.dtype)
    return torch.nn.functional.dropout(weights, dropout_p, training=dropout_p > 0) @ value
