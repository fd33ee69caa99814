"""Finds the structure in the mask that a model asks for.

transformers describes a mask as a function of (sample, head, query, key), composed by a few factories. We have those
note their arguments on the function that they return. Anything else in a function makes the mask a prepared tensor.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from sdpa_memeff import masks
from sdpa_memeff._transformers import is_exporting_to_onnx, is_ours, wrap
from sdpa_memeff._transformers.lazy_mask import UNBOUNDED, LazyMask

MaskFunction = Callable[..., Any]
Reach = tuple[Any, Any]  # How many keys a query sees before and after its own place: numbers, or [batch, queries].

_FACTORIES = (
    *("and_masks", "or_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay", "chunked_overlay"),
    *("packed_sequence_mask_function", "remap_positions_for_packed_sequence", "blockwise_overlay"),
)
_NEED_A_TENSOR = ("deepseek_v4",)  # It asks isinstance(mask, Tensor).


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> LazyMask | Tensor | None:
    """The mask of "eager", as a LazyMask. Even one that hides nothing is kept: without it a layer is taken at its word,
    and some encoders' layers claim to be causal."""
    arguments = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    model_type = getattr(kwargs.get("config"), "model_type", None)
    if model_type in _NEED_A_TENSOR or torch.jit.is_tracing() or is_exporting_to_onnx():
        return masking_utils.eager_mask(*arguments, dtype=dtype, device=device, **kwargs)
    lazy = functools.partial(LazyMask, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))
    is_custom = kwargs.get("use_vmap", False)
    may_skip = kwargs.get("allow_is_bidirectional_skip", False)

    # One row is cheapest as it is. With a static cache it also has one form at every step, for one compiled graph.
    is_row = q_length == 1 and not may_skip and (attention_mask is not None or not kwargs.get("allow_is_causal_skip"))
    places = _Places(q_offset, q_length, device)
    reach = None if is_row else _reach(mask_function, places, is_custom)
    if reach is None:
        dense = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False, use_vmap=is_custom, device=device)
        return lazy(rest=dense.contiguous() if q_length == 1 else masks.prepare(dense))

    padding = _padding(attention_mask, kv_length, kv_offset)
    before, after = reach
    if not isinstance(before, Tensor) and not isinstance(after, Tensor):
        ends_at_last_key = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        if ends_at_last_key or reach == (UNBOUNDED, UNBOUNDED):
            may_be_packed = attention_mask is None and after == 0 and 1 < q_length == kv_length
            return lazy(band=reach, rest=padding, may_be_packed=bool(may_be_packed))
    diagonal = (places.indices() - kv_offset).expand(batch_size, -1)
    return lazy(ranges=(diagonal - before, diagonal + after + 1), rest=padding)


def _padding(attention_mask: Tensor | None, keys: int, offset: int) -> Tensor | None:
    """[batch, 1, 1, keys], or None if nothing is padded. Asking waits for the device once, as "sdpa" does."""
    if attention_mask is None:
        return None
    row = masking_utils.prepare_padding_mask(attention_mask, keys, offset)[:, None, None, offset : offset + keys].bool()
    return row if is_tracing(row) or not row.all() else None


class _Places:
    """Where the queries stand among all tokens so far, and at which positions a mask function sees them."""

    def __init__(self, offset: int | Tensor, count: int, device: Any, position_ids: Tensor | None = None) -> None:
        self.offset, self.count, self.device, self.position_ids = offset, count, device, position_ids

    def indices(self) -> Tensor:
        return torch.arange(self.count, device=self.device) + self.offset

    def positions(self) -> Tensor:
        return self.indices() if self.position_ids is None else self.position_ids[:, self.indices()]


def _reach(function: MaskFunction, places: _Places, is_custom: bool) -> Reach | None:
    """None unless each query is known to see one run of keys, which includes its own."""
    if function is masking_utils.causal_mask_function:
        return UNBOUNDED, 0
    if function is masking_utils.bidirectional_mask_function:
        return UNBOUNDED, UNBOUNDED
    factory, arguments = _origin(function)
    if factory == "sliding_window_overlay" and arguments[0] > 0:
        return min(arguments[0] - 1, UNBOUNDED), UNBOUNDED
    if factory == "sliding_window_bidirectional_overlay" and arguments[0] >= 0:
        return min(arguments[0], UNBOUNDED), min(arguments[0], UNBOUNDED)
    if factory == "chunked_overlay":
        size, left_padding = arguments
        before = (places.positions() - left_padding[:, None]) % size
        return before, size - 1 - before
    if factory == "packed_sequence_mask_function" and not is_custom:  # Then the ids come from a cumsum.
        return _within_run(arguments[0], places)
    if factory == "remap_positions_for_packed_sequence":
        # Within a document, positions and places differ by a constant.
        return _reach(arguments[0], _Places(places.offset, places.count, places.device, arguments[1]), is_custom)
    if factory == "and_masks":
        return _combine([_reach(part, places, is_custom) for part in arguments], min, "clamp_max")
    if factory == "or_masks" and arguments:
        others = [_block_reach(part, places) or _reach(part, places, is_custom) for part in arguments[1:]]
        return _combine([_reach(arguments[0], places, is_custom), *others], max, "clamp_min")
    return None


def _combine(reaches: list[Reach | None], of_numbers: Callable[..., int], of_tensors: str) -> Reach | None:
    def pick(a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(b, Tensor) else (a, b)
        return getattr(a, of_tensors)(b) if isinstance(a, Tensor) else of_numbers(a, b)

    known = [reach for reach in reaches if reach is not None]
    if not known or len(known) < len(reaches):
        return None
    return functools.reduce(pick, [reach[0] for reach in known]), functools.reduce(pick, [reach[1] for reach in known])


def _within_run(sorted_ids: Tensor, places: _Places) -> Reach:
    sorted_ids, indices = sorted_ids.contiguous(), places.indices()
    own = sorted_ids[:, indices].contiguous()
    return indices - torch.searchsorted(sorted_ids, own), torch.searchsorted(sorted_ids, own, right=True) - 1 - indices


def _block_reach(function: MaskFunction, places: _Places) -> Reach | None:
    """The tokens of an image, which share an id, see each other. Text has a negative id, and gains nothing."""
    factory, arguments = _origin(function)
    if factory != "blockwise_overlay" or is_tracing(arguments[0]):
        return None
    ids = arguments[0].long()
    starts = ids[:, 1:] != ids[:, :-1]
    if (starts & (ids[:, 1:] >= 0) & (ids[:, 1:] <= ids.cummax(1).values[:, :-1])).any():  # An id may have come back.
        return None
    return _within_run(torch.nn.functional.pad((starts | (ids[:, 1:] < 0)).cumsum(1), (1, 0)), places)


def _origin(function: MaskFunction) -> tuple[str, tuple[Any, ...]]:
    """The factory that made a function, and its arguments."""
    return getattr(function, "made_by", ("", ()))


def _noting(factory: str) -> Callable[..., MaskFunction]:
    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> MaskFunction:
        function = original(*args, **kwargs)
        if not kwargs:
            function.made_by = factory, args
        return function

    return make


def document_ids(position_ids: Tensor | None, batch: int, length: int) -> Tensor | None:
    """A document starts at each of the lowest position ids, as it does for flash attention. None if there is only one
    in each sample, or if these are not the positions of text."""
    if position_ids is None or position_ids.dim() != 2 or position_ids.size(1) != length:
        return None
    if position_ids.size(0) not in (1, batch):
        return None
    ids = (position_ids == position_ids.amin(1, keepdim=True)).cumsum(1).expand(batch, -1)
    return ids if is_tracing(ids) or (ids[:, 0] != ids[:, -1]).any() else None


def mark_documents(forward: Callable[..., Any], decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """For a decoder that keeps its position ids from its mask: passes the documents on as offsets."""
    ids = _unmarked_documents(args, kwargs) if is_ours(decoder.config) else None
    if ids is not None:
        kwargs["cu_seq_lens_q"] = kwargs["cu_seq_lens_k"] = _offsets(ids)
    return forward(decoder, *args, **kwargs)


def _unmarked_documents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Those of a decoder's first step, if only its position ids tell of them."""
    positions, cache = kwargs.get("position_ids"), kwargs.get("past_key_values")
    is_marked = len(args) > 1 or any(kwargs.get(name) is not None for name in ("attention_mask", "cu_seq_lens_q"))
    if positions is None or is_marked or (cache is not None and (is_tracing(positions) or cache.get_seq_length() > 0)):
        return None
    tokens = next((t for t in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None), None)
    return None if tokens is None else document_ids(positions, *tokens.shape[:2])


def _offsets(ids: Tensor) -> Tensor:
    """Through all samples. To have a fixed length they end with empty documents."""
    starts = (ids.diff(prepend=ids[:, :1] - 1) != 0).flatten()
    numbers = torch.arange(starts.numel() + 1, device=ids.device)
    return torch.searchsorted(starts.cumsum(0), numbers, right=True, out_int32=True)


def _preprocess(original: Callable[..., Any], config: Any, embeds: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets a finished mask pass, and finds packed documents also beside an empty cache, where transformers does not."""
    if isinstance(mask, LazyMask):
        return True, mask, None, None, None, None, None
    is_done, mask, documents, queries, keys, *offsets = original(config, embeds, mask, *args, **kwargs)
    cache, position_ids, *_ = *args, None, None
    if is_ours(config) and not is_done and mask is None and cache is not None and 1 < queries == keys:
        documents = document_ids(position_ids, embeds.size(0), queries)
    return is_done, mask, documents, queries, keys, *offsets


def install() -> None:
    for factory in _FACTORIES:
        if hasattr(masking_utils, factory):
            wrap(masking_utils, factory, _noting(factory))
    wrap(masking_utils, "_preprocess_mask_arguments", _preprocess)
