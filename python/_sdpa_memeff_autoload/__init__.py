"""SDPA_MEMEFF=1. Every `import torch` loads this module, so it stands outside the package and imports none of it."""

import sys

from _sdpa_memeff_autoload.environment import BATCH_INVARIANT, requested


def autoload() -> None:
    """The `torch.backends` entry point.

    The package enables itself at the end of its own import, which is the only safe moment when it is the package that
    is importing torch.
    """
    if "sdpa_memeff" not in sys.modules and (requested() or requested(BATCH_INVARIANT)):
        import sdpa_memeff  # noqa: F401
