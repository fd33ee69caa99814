"""Gets round the places where transformers decides by an implementation's name.

Each change applies only to a config that has our name.
"""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel

from sdpa_memeff._transformers import NAME, is_exporting_to_onnx, is_ours, wrap
from sdpa_memeff._transformers.masking import mark_documents

_IS_FLASH = "is_flash_attention_requested"
_HIDE_POSITION_IDS = ("OPTDecoder", "Kosmos2_5TextTransformer")


def _choose(original: Callable[..., str], model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
    """transformers refuses any name with "sdpa" in it for a model that SDPA cannot serve, such as one with sinks. What
    matters to us is whether the model calls the attention function."""
    if requested_attention != NAME:
        return original(model, requested_attention, *args, **kwargs)
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel) and kind is not PreTrainedModel]
    files = [sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules]
    if not model._can_set_attn_implementation() and not any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files):
        default = original(model, None, *args, **kwargs)
        advice = "; sdpa_memeff.enable() serves that" if default == "sdpa" else ""
        message = f'{type(model).__name__} has attention code of its own, so it uses "{default}", not "{NAME}"{advice}'
        warnings.warn(message, stacklevel=2)
        return default
    for file in files:
        _adapt(file)
    return NAME


@functools.cache
def _adapt(file: ModuleType) -> None:
    """Prepares the module that defines a model."""
    for name, value in list(vars(file).items()):
        if name.endswith("ATTENTION_CLASSES") and "eager" in value:  # A layer with a class for each name, as in SAM.
            value.setdefault(NAME, value.get("sdpa", value["eager"]))
        if isinstance(value, type) and value.__module__ == file.__name__ and _hides_position_ids(value):
            wrap(value, "forward", mark_documents)
    if _asks_for_flash_only_to_pass_offsets(file):
        wrap(file, _IS_FLASH, _takes_offsets)
    if hasattr(file, "MiniMaxM3VLIndexer"):
        wrap(file.MiniMaxM3VLIndexer, "forward", _index_as_for_sdpa)


def _hides_position_ids(kind: type) -> bool:
    """From its mask. A decoder with several axes of positions does so unless it gets a further one for the text."""
    forward = vars(kind).get("forward")
    if not issubclass(kind, PreTrainedModel) or not inspect.isfunction(forward):
        return False
    return kind.__name__ in _HIDE_POSITION_IDS or "text_position_ids" in inspect.unwrap(forward).__code__.co_varnames


def _asks_for_flash_only_to_pass_offsets(file: ModuleType) -> bool:
    """Vision towers give flash attention all their windows in one call, and call anyone else once for each window."""
    owners = [file, *(value for value in vars(file).values() if isinstance(value, type))]
    functions = [
        inspect.unwrap(value) for owner in owners for value in vars(owner).values() if inspect.isfunction(value)
    ]
    own = [f.__code__ for f in functions if inspect.isfunction(f) and f.__module__ == file.__name__]
    askers = [code for code in own if _IS_FLASH in code.co_names and code.co_name != "__init__"]
    return bool(askers) and all("cu_seqlens" in code.co_varnames + code.co_cellvars for code in askers)


def _takes_offsets(original: Callable[..., bool], config: Any = None, *args: Any, **kwargs: Any) -> bool:
    return not is_exporting_to_onnx() if is_ours(config) else original(config, *args, **kwargs)


def _index_as_for_sdpa(original: Callable[..., Any], indexer: Any, *args: Any, **kwargs: Any) -> Any:
    """For a name that it does not know, MiniMax-M3 chooses blocks and then drops the padding mask."""
    config = indexer.config
    if is_ours(config):
        indexer.config = types.SimpleNamespace(**vars(config), _attn_implementation="sdpa")
    try:
        return original(indexer, *args, **kwargs)
    finally:
        indexer.config = config


def install() -> None:
    wrap(PreTrainedModel, "get_correct_attn_implementation", _choose)
