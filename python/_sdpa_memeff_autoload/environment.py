"""The variables that switch the backend on, which both the entry point and the package read."""

import os
import warnings

BATCH_INVARIANT = "SDPA_MEMEFF_BATCH_INVARIANT"
_MEANINGS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["", "0", "false", "no", "off"], False)


def setting(name: str = "SDPA_MEMEFF") -> bool | None:
    """What the variable says, or None if it is not understood."""
    return _MEANINGS.get(os.environ.get(name, "").strip().lower())


def requested(name: str = "SDPA_MEMEFF") -> bool:
    """Whether the environment asks for the backend, or for what the variable names."""
    if setting(name) is None:
        value = os.environ[name]
        what = "the backend" if name == "SDPA_MEMEFF" else "it"
        warnings.warn(f"{name}={value!r} is not understood, so {what} stays off. Use 1 or 0.", stacklevel=1)
    return bool(setting(name))
