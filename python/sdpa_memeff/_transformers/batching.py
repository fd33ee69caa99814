"""Continuous batching, as in `generate_batch`, which then treats us as it does flash attention: no masks, CUDA graphs,
and a block table for the steps that only decode."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache as cache_module
from transformers.generation.continuous_batching import continuous_api, initialization, input_outputs

from sdpa_memeff import _devices
from sdpa_memeff._attention import attend
from sdpa_memeff._structure import Blocks, Structure
from sdpa_memeff._transformers import is_ours, wrap
from sdpa_memeff._transformers.lazy_mask import LazyMask

ARGUMENTS = (
    *("read_index", "write_index", "block_table", "k_cache", "v_cache", "max_seqlen_q", "max_seqlen_k"),
    *("logits_indices", "logits_processor_args"),  # Harmless.
)


def attend_to_cache(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Any,
    key_offsets: Any,
    options: dict[str, Any],
    step: dict[str, Any],
) -> Tensor:
    """The step's tokens lie end to end: [1, heads, tokens, dim]."""
    window = _window(module)
    options = {name: option for name, option in options.items() if option is not None} | {"enable_gqa": True}
    longest_query, longest_keys = (step.get(f"max_length_{of}") or step[f"max_seqlen_{of}"] for of in "qk")
    table, pages = step.get("block_table"), (step.get("k_cache"), step.get("v_cache"))
    if (cache := step.get("cache")) is not None and _is_left_to_us(cache):
        if isinstance(key_offsets, dict):
            kind = "full_attention" if window is None else "sliding_attention"
            key_offsets, longest_keys = key_offsets[kind], longest_keys[kind]
        if table is None:
            rows = cache.update(key, value, module.layer_idx, step["read_index"], step["write_index"])
            key, value = (tensor.transpose(0, 1)[None] for tensor in rows)
        else:
            group, layer = cache.layer_index_to_group_indices[module.layer_idx]
            rows = cache.key_cache[layer], cache.value_cache[layer]
            table, pages = table[group], tuple(tensor.unflatten(0, (-1, cache.block_size)) for tensor in rows)
    if isinstance(key_offsets, dict):
        raise NotImplementedError(f"{type(module).__name__} does not use the cache of continuous batching")

    if table is not None:
        return _decode(query, key, value, *pages, table, key_offsets.diff(), options)
    # The cache made these offsets, so they are not checked again in every layer. The window is made in one piece with
    # them, and so follows each sequence's diagonal. Joined to them by `&`, it would follow that of the whole step.
    sequences = Blocks(query_offsets, longest_query), Blocks(key_offsets, longest_keys)
    mask = Structure(None if window is None else window - 1, 0, True, sequences)
    return attend(query, key, value, mask, None, False, options | {"unverified": True})[0]


def _is_left_to_us(cache: Any) -> bool:
    """In older versions the model does not know of the cache, and the attention function has to update it."""
    return hasattr(cache, "key_cache")


def _window(module: Any) -> int | None:
    """By the rule that the cache goes by."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Any,
    value_pages: Any,
    table: Tensor,
    lengths: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Appends one token to each sequence, and attends in place. Pages are [pages, page_size, heads, dim].

    The sequences that pad a CUDA graph's batch have no length and no page. They repeat the first one's write.
    """
    writers = torch.arange(len(lengths), device=lengths.device) * (lengths > 0)
    last, page_size = lengths[writers] - 1, key_pages.size(1)
    slots = table[writers, last // page_size], last % page_size
    for pages, new in ((key_pages, key), (value_pages, value)):
        pages[slots] = new[0].transpose(0, 1)[writers].to(pages.dtype)
    paging = {"block_table": table, "key_counts": lengths}
    tensors = query.transpose(0, 2), key_pages.transpose(1, 2), value_pages.transpose(1, 2)
    return attend(*tensors, None, None, False, options | paging)[0].transpose(0, 2)


def _keep_our_name(original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not is_ours(model.config.get_text_config()):
        original(manager, model, *args, **kwargs)


def _graph_only_our_gpu_kernels(
    original: Callable[..., None],
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Without masks, transformers chooses CUDA graphs on any machine that has a GPU, wherever the model is."""
    batching = continuous_batching_config
    is_open = is_ours(model.config.get_text_config()) and batching.use_cuda_graph is None
    if is_open and not (model.device.type == "cuda" and _devices.has_kernels(model.device)):
        batching = copy.copy(batching)
        batching.use_cuda_graph = False
    original(manager, model, generation_config, batching, *args, **kwargs)


def _keep_the_block_table(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """The cache does without it by itself if a layer cannot use it."""
    if not is_ours(config):
        original(config, *args, **kwargs)


def _needs_no_mask(original: Callable[..., bool], config: Any = None, *args: Any, **kwargs: Any) -> bool:
    return is_ours(config) or original(config, *args, **kwargs)


def _with_a_finished_mask(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that does not know of the cache would wait for the device at each step, to make a mask that we ignore."""
    inputs = original(batch, *args, **kwargs)
    if is_ours(batch.config) and _is_left_to_us(batch.cache):
        tokens = inputs["input_ids"].size(1)
        inputs["attention_mask"] = LazyMask((1, 1, tokens, tokens), batch.model_dtype, batch.device)
    return inputs


def _finish_clearing(original: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
    """Without masks, inputs arrive on a stream of their own, which does not wait for the one that clears their buffers.
    On a busy GPU the clearing can come last, and spoil the first batch."""
    original(batch, *args, **kwargs)
    if is_ours(batch.config) and batch.device.type == "cuda":
        torch.cuda.current_stream(batch.device).synchronize()


def install() -> None:
    for owner, name, wrapper in (
        (continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_our_name),
        (continuous_api.ContinuousBatchingManager, "__init__", _graph_only_our_gpu_kernels),
        (initialization, "ensure_block_table_is_available", _keep_the_block_table),
        (initialization, "ensure_decode_fast_path_is_available", _keep_the_block_table),  # Its older name.
        (initialization, "is_flash_attention_requested", _needs_no_mask),
        (cache_module, "is_flash_attention_requested", _needs_no_mask),
        (input_outputs.ContinuousBatchingIOs, "get_model_kwargs", _with_a_finished_mask),
        (input_outputs.ContinuousBatchingIOs, "__init__", _finish_clearing),
        (input_outputs.ContinuousBatchingIOs, "reset", _finish_clearing),
    ):
        if hasattr(owner, name):
            wrap(owner, name, wrapper)
