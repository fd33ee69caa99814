"""Jagged nested tensors choose their backend in Python, and never reach the shim."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa_memeff._ops import is_batch_invariant
from sdpa_memeff._torch.patches import Patch, wrap


def _only_ours_if_invariant(select: Callable[..., Any], *arguments: Any) -> Any:
    backend = select(*arguments)
    if backend != torch._C._SDPBackend.EFFICIENT_ATTENTION and is_batch_invariant():
        raise RuntimeError(
            "sdpa_memeff: cannot make this call batch-invariant, because PyTorch gives these nested tensors to "
            f"{backend.name}. On a GPU, put the call under sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)"
        )
    return backend


INVARIANCE = Patch(
    "torch.nested._internal.sdpa", lambda sdpa: wrap(sdpa, "_select_sdp_backend", _only_ours_if_invariant)
)
