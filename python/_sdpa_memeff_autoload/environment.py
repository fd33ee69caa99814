"""The variable SDPA_MEMEFF, which both the entry point and the package read."""

import os
import warnings

_MEANINGS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["", "0", "false", "no", "off"], False)


def setting() -> bool | None:
    """What the variable says, or None if it is not understood."""
    return _MEANINGS.get(os.environ.get("SDPA_MEMEFF", "").strip().lower())


def requested() -> bool:
    """Whether the environment asks for the backend."""
    if setting() is None:
        value = os.environ["SDPA_MEMEFF"]
        warnings.warn(f"SDPA_MEMEFF={value!r} is not understood, so the backend stays off. Use 1 or 0.", stacklevel=1)
    return bool(setting())
