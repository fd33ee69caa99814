"""What torch.compile has to be told: that attention may draw random numbers, and that its caches depend on us."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sdpa_memeff import _library
from sdpa_memeff._ops import ops
from sdpa_memeff._patches import Patch

aten = torch.ops.aten


def _never_merge_calls(compile_utils: Any) -> None:
    """The partitioner would merge two calls with equal arguments, and so their dropout."""
    forwards = ops.attention, aten._scaled_dot_product_efficient_attention, aten._efficient_attention_forward
    compile_utils.rand_ops.extend(forwards)


PATCHES = [Patch("torch._functorch.compile_utils", _never_merge_calls)]


@contextlib.contextmanager
def separate_caches() -> Iterator[None]:
    """The shim runs at trace time, unknown to the keys of torch.compile's caches, so we add to their tag."""
    config: Any = torch.compiler.config
    suffix = f"+sdpa_memeff{_library.path().stat().st_size}"  # The size tells one build from another.
    # In torch 2.14 an assignment reaches only this thread, so change the value that every thread falls back to.
    entry = config._config["cache_key_tag"]
    fallback = entry.env_value_default
    entry.env_value_default = (fallback if isinstance(fallback, str) else entry.default) + suffix
    if suffix not in config.cache_key_tag:
        config.cache_key_tag += suffix
    try:
        yield
    finally:
        entry.env_value_default = fallback
        if suffix in config.cache_key_tag:
            config.cache_key_tag = config.cache_key_tag.replace(suffix, "")
