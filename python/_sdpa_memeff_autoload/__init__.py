"""SDPA_MEMEFF=1. Every `import torch` loads this module, so it stands outside the package and imports none of it."""

import os
import sys
import warnings

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def requested() -> bool:
    """Whether the environment asks for the backend."""
    value = os.environ.get("SDPA_MEMEFF", "")
    word = value.strip().lower()
    if word not in _ON + _OFF:
        warnings.warn(f"SDPA_MEMEFF={value!r} is not understood, so the backend stays off. Use 1 or 0.", stacklevel=1)
    return word in _ON


def autoload() -> None:
    """The `torch.backends` entry point.

    The package enables itself at the end of its own import, which is the only safe moment when it is the package that
    is importing torch.
    """
    if "sdpa_memeff" not in sys.modules and requested():
        import sdpa_memeff  # noqa: F401
