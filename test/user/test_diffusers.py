"""Models from diffusers reach our kernels in the ways that the manual gives, and equal the math backend."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
import sdpa_memeff.xformers
from support import our_kernels

diffusers = pytest.importorskip("diffusers")
pytestmark = [pytest.mark.one_family, pytest.mark.filterwarnings("ignore:.*align")]


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 24, "attention_head_dim": 2}
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": 10, "encoder_hidden_states": torch.randn(2, 77, 24)}
    padding = torch.arange(77) < torch.tensor([[77], [9]])
    return diffusers.UNet2DConditionModel(**blocks, **sizes), inputs | {"encoder_attention_mask": padding}


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"in_channels": 4, "joint_attention_dim": 24, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    inputs = {"hidden_states": torch.randn(2, 64, 4), "encoder_hidden_states": torch.randn(2, 11, 24)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}
    inputs |= {"img_ids": 8 * torch.rand(64, 3), "txt_ids": torch.zeros(11, 3)}
    return diffusers.FluxTransformer2DModel(**sizes), inputs


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "in_channels": 4, "out_channels": 4, "text_dim": 24}
    sizes |= {"ffn_dim": 32, "num_layers": 1, "rope_max_seq_len": 32}
    inputs = {"hidden_states": torch.randn(2, 4, 3, 8, 8), "encoder_hidden_states": torch.randn(2, 11, 24)}
    return diffusers.WanTransformer3DModel(**sizes), inputs | {"timestep": torch.tensor([10, 500])}


def output_and_gradients(model, inputs):
    out = model(**inputs).sample
    gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()), materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("build", "way"), [(unet, "kernel"), (unet, "xformers"), (flux, "kernel"), (flux, "backend"), (wan, "backend")]
)
def test_every_call_is_ours_and_equals_math(device, monkeypatch, build, way):
    with torch.device(device):
        model, inputs = build()
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions use TF32.
        with sdpa_kernel(SDPBackend.MATH):
            expected = output_and_gradients(model, inputs)
        if way == "backend":
            model.set_attention_backend("_native_efficient")
        if way == "xformers":
            monkeypatch.setattr(diffusers.models.attention_processor, "xformers", sdpa_memeff.xformers)
            model.set_attn_processor(diffusers.models.attention_processor.XFormersAttnProcessor())
        choice = sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if way == "kernel" else contextlib.nullcontext()
        with sdpa_memeff.enabled(), choice, our_kernels(backward=True), sdpa_memeff.record() as recording:
            results = output_and_gradients(model, inputs)
    assert recording.passed_on == 0, str(recording)
    for got, want in zip(results, expected):
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()
