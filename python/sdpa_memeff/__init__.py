"""A faster memory-efficient backend for torch.nn.functional.scaled_dot_product_attention."""

from _sdpa_memeff_autoload import environment as _environment
from sdpa_memeff import _switch, _transformers, _varlen_attn, masks
from sdpa_memeff._attention import attention
from sdpa_memeff._diagnostics.explain import explain
from sdpa_memeff._diagnostics.record import record
from sdpa_memeff._switch import batch_invariant, disable, enable, enabled, is_enabled

__all__ = ["attention", "batch_invariant", "disable", "enable", "enabled", "explain", "is_enabled", "masks", "record"]

_varlen_attn.register()
_switch.load(and_enable=_environment.requested())
if is_enabled():  # By the environment.
    _transformers.register_on_import()
