"""Tiny models of transformers, which the caller has found to be installed."""

import copy

import torch

from sweep import tiny


def pair(model_type, device, **options):
    """The same model with attn_implementation="sdpa_memeff" and with "eager"."""
    torch.manual_seed(0)
    kind, config = tiny.build(model_type)
    ours, eager = (
        kind._from_config(copy.deepcopy(config), attn_implementation=name, **options).eval()
        for name in ("sdpa_memeff", "eager")
    )
    tiny.randomize(eager)
    ours.load_state_dict(eager.state_dict())
    return ours.to(device), eager.to(device)


def assert_same(got, want):
    """To 1e-4 of each tensor's largest element. A key bias has a gradient of zero, which is all rounding."""
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name] - want[name]).abs().max() <= 1e-4 * want[name].abs().max() + 1e-6, name
