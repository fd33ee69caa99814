"""Importing this module registers `attn_implementation="sdpa_memeff"` with Hugging Face transformers.

A model then computes what it does with "eager", but masks stay in linear memory, and grouped heads, biases, soft caps
and sinks reach the kernels as they are.
"""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError("sdpa_memeff.transformers needs transformers: pip install 'transformers>=5.17'") from error

from sdpa_memeff._transformers import NAME, batching, forward, gates, masking

__all__: list[str] = []

AttentionInterface.register(NAME, forward.attention_forward)
AttentionMaskInterface.register(NAME, masking.make_mask)
masking.install()
gates.install()
batching.install()
