"""A model of autocast, for the code that has to see a call as the kernels would."""

from typing import Any

import torch
from torch import Tensor


def autocast(argument: Any) -> Any:
    """What autocast, if it is on, makes of one of SDPA's arguments."""
    if not isinstance(argument, Tensor) or not argument.is_floating_point() or argument.dtype == torch.float64:
        return argument
    device = argument.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)  # Meta has no autocast to ask about.
    return argument.to(torch.get_autocast_dtype(device)) if is_on else argument


def autocast_bias(bias: Any) -> Any:
    """The same for the private op's bias, which keeps its precision in float32."""
    return autocast(bias) if isinstance(bias, Tensor) and bias.element_size() == 2 else bias
