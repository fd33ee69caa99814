"""Switches the backend on and off for the whole process."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from sdpa_memeff import _autograd, _compile, _dtensor, _fakes, _library, _ops, _patches, _tangents, _vmap

_lock = threading.Lock()
_while_enabled = contextlib.ExitStack()
_python_kernels = torch.library.Library("sdpa_memeff", "FRAGMENT")


def load() -> None:
    """Loads the library and completes its private ops. Nothing of PyTorch's changes before enable()."""
    if problem := _library.load():
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return
    for module in (_ops, _fakes, _dtensor, _tangents, _autograd, _vmap):
        module.register(_python_kernels)


def enable() -> None:
    """Makes sdpa_memeff the memory-efficient backend of F.scaled_dot_product_attention, in every thread.

    PyTorch's own flags, such as `sdpa_kernel`, then choose between it and the other backends.
    """
    _library.require()
    with _lock, warnings.catch_warnings():
        if is_enabled():
            return
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # The dispatcher's, of any override.
        _patches.require(*_fakes.PATCHES, *_compile.PATCHES, *_dtensor.PATCHES)
        _while_enabled.enter_context(_compile.separate_caches())
        _while_enabled.enter_context(_vmap.aten_rules())
        _ops.ops.set_enabled(True)


def disable() -> None:
    """Gives attention back to PyTorch. A forward pass that ran on our kernels still gets our backward pass."""
    with _lock:
        if is_enabled():
            _ops.ops.set_enabled(False)
            _while_enabled.close()


def is_enabled() -> bool:
    """Whether the backend is switched on."""
    return _library.load() is None and _ops.ops.is_enabled()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Switches the backend on, for the whole process, and afterwards back to what it was."""
    restore = enable if is_enabled() else disable
    enable()
    try:
        yield
    finally:
        restore()


_patches.on_late_failure.append(disable)
