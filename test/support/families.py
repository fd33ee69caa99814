"""Most tests are small enough to run in strips, so each also runs on the kernels that large calls get."""

import contextlib

import torch

from sdpa_memeff import _ops


def tiled_families():
    return ["hopper", "portable"] if torch.cuda.get_device_capability()[0] == 9 else ["portable"]


@contextlib.contextmanager
def in_tiles(family):
    was_tiled, was_portable = _ops.force_tiles(True), _ops.force_portable(family == "portable")
    try:
        yield
    finally:
        _ops.force_tiles(was_tiled)
        _ops.force_portable(was_portable)
