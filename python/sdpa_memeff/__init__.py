"""A faster memory-efficient backend for torch.nn.functional.scaled_dot_product_attention."""

import _sdpa_memeff_autoload
from sdpa_memeff import _library, _switch, masks
from sdpa_memeff._attention import attention
from sdpa_memeff._explain import explain
from sdpa_memeff._record import record
from sdpa_memeff._switch import disable, enable, enabled, is_enabled

__all__ = ["attention", "disable", "enable", "enabled", "explain", "is_enabled", "masks", "record"]

_switch.load()
# A library that did not load has been reported. Raising here would break `import torch`, and the doctor with it.
if _sdpa_memeff_autoload.requested() and _library.load() is None:
    enable()
