"""Switches the backend, and batch invariance, on and off for the whole process."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from _sdpa_memeff_autoload import environment
from sdpa_memeff import _devices, _fallback, _library, _ops
from sdpa_memeff._torch import (
    autograd,
    compiler,
    context_parallel,
    dtensor,
    fakes,
    flops,
    nested,
    patches,
    tangents,
    vmap,
)

# A FlopCounterMode copies the formulas when it is made, which may be before enable().
_PATCHES_AT_IMPORT = [flops.PRIVATE_OPS, flops.ATEN_OPS, _devices.CONSTANT_IN_GRAPHS]
_PATCHES = [
    *_PATCHES_AT_IMPORT,
    *compiler.DROPOUT,
    *compiler.RECOMPUTATION,
    compiler.CPP_WRAPPER,
    context_parallel.RING,
    dtensor.PROPAGATION,
    fakes.ATEN_METAS,
    vmap.ATEN_RULES,
]
_INVARIANCE_PATCHES = [*compiler.INVARIANCE, nested.INVARIANCE]


@dataclasses.dataclass(eq=False)
class _Block:
    """A `with enabled()` that has not ended."""

    was_enabled: bool


_lock = threading.RLock()
_blocks: list[_Block] = []  # Of every thread, oldest first.
_invariant_blocks = 0  # Of every thread. The environment variable is one that never ends.
_while_enabled = contextlib.ExitStack()
_python_kernels = torch.library.Library("sdpa_memeff", "FRAGMENT")

# A child must not inherit a switch that is half thrown, or a lock whose holder it lacks.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(and_enable: bool) -> None:
    """Loads the library and completes its private ops. PyTorch's own kernels do not change before enable().

    It only warns of a problem, because raising would break `import torch`, and the doctor with it.
    """
    try:
        _library.require()
        for module in (_ops, compiler, fakes, dtensor, tangents, autograd, vmap, _fallback):
            module.register(_python_kernels)
        patches.on_late_failure.append(disable)
        patches.require(*_PATCHES_AT_IMPORT)
        is_invariant = environment.requested(environment.BATCH_INVARIANT)
        if and_enable or is_invariant:
            enable()
        if is_invariant:
            _count_invariant_blocks(+1)
    except (_library.LibraryError, patches.PatchError) as problem:
        warnings.warn(str(problem), RuntimeWarning, stacklevel=2)


def enable() -> None:
    """Makes sdpa_memeff the memory-efficient backend of F.scaled_dot_product_attention, in every thread.

    PyTorch's own flags, such as `sdpa_kernel`, then choose between it and the other backends.
    """
    _library.require()
    with _lock:
        if is_enabled():
            return
        _devices.warn_of_gpus_without_kernels()
        patches.require(*_PATCHES)
        _while_enabled.enter_context(compiler.separate_caches(_invariant_blocks > 0))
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
    """Switches the backend on, for the whole process, and afterwards back to what it was.

    Where blocks overlap, as they may in two threads, it stays on until the last of them has ended.
    """
    with _lock:
        block = _Block(is_enabled())
        enable()
        _blocks.append(block)
    try:
        yield
    finally:
        _end(block)


def _end(block: _Block) -> None:
    with _lock:
        place = _blocks.index(block)
        del _blocks[place]
        if place < len(_blocks):  # A later block still needs the backend, and restores the state in this one's stead.
            _blocks[place].was_enabled = block.was_enabled
        elif block.was_enabled:
            enable()
        else:
            disable()


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row of attention the same bits in any batch, and in prefill, a chunk or a decoding step.

    It also switches the backend on. Every call of F.scaled_dot_product_attention then runs on our kernels, or raises.
    Like `enabled`, it holds for the whole process until the last of any overlapping blocks has ended.
    """
    with enabled():
        _count_invariant_blocks(+1)
        try:
            yield
        finally:
            _count_invariant_blocks(-1)


def _count_invariant_blocks(change: int) -> None:
    global _invariant_blocks
    with _lock:
        if change > 0:
            patches.require(*_INVARIANCE_PATCHES)
        _invariant_blocks += change
        is_on = _invariant_blocks > 0
        if _ops.ops.set_batch_invariant(is_on) != is_on and is_enabled():
            _while_enabled.close()
            _while_enabled.enter_context(compiler.separate_caches(is_on))
