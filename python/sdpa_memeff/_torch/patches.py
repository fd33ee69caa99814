"""Applies our patches to PyTorch's private names. Results would be wrong without them, so none may fail quietly."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from sdpa_memeff._torch.imports import torch_has_module, when_imported


class PatchError(RuntimeError):
    """This torch lacks a private name that we patch."""


class Patch(NamedTuple):
    """`apply` must read each name before it writes it, so that a missing one raises."""

    module: str
    apply: Callable[[Any], None]


on_late_failure: list[Callable[[], None]] = []

_failures: dict[Patch, str | None] = {}  # Of every patch that has been applied, or is waiting for its module.


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


@contextlib.contextmanager
def overriding_quietly() -> Iterator[None]:
    """The dispatcher warns of any kernel that replaces another."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


def _complaint(module: str, cause: object) -> str:
    return (
        f"sdpa_memeff has to patch {module}, which in torch {torch.__version__} is not as it expects ({cause}). "
        "The backend is disabled. Install a version of torch that sdpa_memeff supports."
    )


@contextlib.contextmanager
def private_names_of(module: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise PatchError(_complaint(module, repr(error))) from error


def require(*patches: Patch) -> None:
    """Applies each patch once: now, or else when its module is imported. Raises if one has failed, now or before."""
    for patch in patches:
        if patch not in _failures:
            _failures[patch] = None if torch_has_module(patch.module) else _complaint(patch.module, "it has gone")
            when_imported(patch.module, functools.partial(_apply, patch, patch.module not in sys.modules))
        if failure := _failures[patch]:
            raise PatchError(failure)


def _apply(patch: Patch, is_late: bool, module: ModuleType) -> None:
    try:
        with private_names_of(patch.module):
            patch.apply(module)
    except PatchError as error:
        _failures[patch] = str(error)
        if is_late:  # An exception here would leave one of PyTorch's packages half imported.
            for callback in on_late_failure:
                callback()
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
