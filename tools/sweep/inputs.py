"""Random inputs for any model, by the names of its arguments."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

LENGTH = 28
Inputs = dict[str, Any]


def tokens(batch: int, length: int = LENGTH) -> Tensor:
    return torch.randint(5, 30, (batch, length))


def inputs_for(model: Any, batch: int = 2) -> Inputs:
    accepted, config = inspect.signature(model.forward).parameters, model.config
    required = {name for name, argument in accepted.items() if argument.default is argument.empty}
    if "grid_thw" in accepted:
        grid = torch.tensor([[1, 12, 10], [1, 4, 6]])
        more = {"merge_sizes": torch.tensor([2, 2])} if "merge_sizes" in accepted else {}
        return {next(iter(accepted)): _patches(model, int(grid.prod(1).sum())), "grid_thw": grid} | more
    if {"spatial_shapes", "pixel_position_ids"} & required:
        return _padded_patches(model, required)

    inputs: Inputs = {"input_ids": tokens(batch)} if "input_ids" in accepted else {}
    if "pixel_values" in accepted:
        if not inputs or "pixel_values" in required or hasattr(model, "get_text_features"):
            inputs["pixel_values"] = _pixels(getattr(config, "vision_config", config), batch)
    elif not inputs and "input_values" in accepted:
        inputs["input_values"] = torch.randn(batch, *[1] * ("padding_mask" in accepted), 9600)
    elif not inputs and "input_features" in accepted:
        inputs["input_features"] = features = _features(model, batch)
        if "input_features_mask" in accepted:
            inputs["input_features_mask"] = torch.ones(batch, max(features.shape[1:]), dtype=torch.long)
    elif not inputs and "past_values" in accepted:
        channels = [config.num_input_channels] if hasattr(config, "num_input_channels") else []
        inputs["past_values"] = torch.randn(batch, min(config.context_length, 256), *channels)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens(batch, 11)
    if "qformer_input_ids" in required:
        inputs["qformer_input_ids"] = tokens(batch, 5)
    return inputs


def _first_layer(model: Any) -> Any:
    return next(part for part in model.modules() if isinstance(part, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)))


def _pixels(config: Any, batch: int) -> Tensor:
    size = getattr(config, "image_size", None) or 64
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    shape = (size, size) if isinstance(size, int) else size
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *shape)


def _patches(model: Any, count: int) -> Tensor:
    shape = _first_layer(model).weight.shape[1:]
    return torch.randn(count, *shape) if len(shape) == 3 else torch.randn(count, math.prod(shape))


def _padded_patches(model: Any, required: set[str]) -> Inputs:
    """Images of 6 x 6 and 3 x 6 patches."""
    real = torch.arange(36) < torch.tensor([[36], [18]])
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).flip(1).where(real[..., None], -1)
    layout = {"pixel_attention_mask": real, "spatial_shapes": torch.tensor([[6, 6], [3, 6]])}
    layout |= {"pixel_position_ids": places, "pixel_values": _patches(model, 72).unflatten(0, (2, 36))}
    return {name: tensor for name, tensor in layout.items() if name in required}


def _features(model: Any, batch: int) -> Tensor:
    """A spectrogram. Its frames come last for a model that starts with a convolution over them."""
    config, layer = getattr(model.config, "encoder_config", model.config), _first_layer(model)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(batch, bins, 2 * config.max_source_positions)
    if hasattr(config, "n_window") or (isinstance(layer, nn.Conv1d) and hasattr(config, "num_mel_bins")):
        return torch.randn(batch, bins, 200)
    return torch.randn(batch, 96, layer.in_features if isinstance(layer, nn.Linear) else bins)
