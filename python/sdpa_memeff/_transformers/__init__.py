"""The parts of sdpa_memeff.transformers. This file alone does not import transformers."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from sdpa_memeff._torch.imports import when_imported

NAME = "sdpa_memeff"
_OLDEST = (5, 17)


def is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def is_exporting_to_onnx() -> bool:
    return (torch.compiler.is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or a method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)


def register_on_import() -> None:
    """Registers the name as soon as a program has loaded transformers' models, if it ever does.

    modeling_utils may be the very module that is importing torch, and so us. Every model imports one of the others.
    """
    for module in ("modeling_utils", "modeling_layers", "masking_utils", "modeling_outputs"):
        when_imported(f"transformers.{module}", _register)


def _register(_: ModuleType) -> None:
    is_ready = hasattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS")
    if is_ready and tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= _OLDEST:
        importlib.import_module("sdpa_memeff.transformers")
