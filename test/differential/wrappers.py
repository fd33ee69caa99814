"""What users wrap attention in. Each program is called as program(attend, q, k, v, mask), and returns the output."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_memeff
from support.compare import switched_off


def plain(attend, *tensors):
    return attend(*tensors)


def autocast(attend, *tensors):
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        return attend(*tensors)


def no_grad(attend, *tensors):
    with torch.no_grad():
        return attend(*tensors)


def inference_mode(attend, *tensors):
    with torch.inference_mode():
        return attend(*tensors)


def checkpointed(attend, *tensors):
    return checkpoint(attend, *tensors, use_reentrant=False)


def reentrant_checkpoint(attend, *tensors):
    return checkpoint(attend, *tensors, use_reentrant=True)


def checkpoint_under_autocast(attend, *tensors):
    return autocast(lambda *tensors: checkpointed(attend, *tensors), *tensors)


def saved_on_cpu(attend, *tensors):
    with torch.autograd.graph.save_on_cpu():
        return attend(*tensors)


def flops_counted(attend, *tensors):
    with FlopCounterMode(display=False):
        return attend(*tensors)


def _is_constant(tensor):
    return tensor is not None and not tensor.requires_grad


def mask_refilled(attend, q, k, v, mask):
    out = attend(q, k, v, mask)
    if _is_constant(mask):
        mask.fill_(1)
    return out


def constants_from_inference_mode(attend, *tensors):
    with torch.inference_mode():
        tensors = [tensor.clone() if _is_constant(tensor) else tensor for tensor in tensors]
    return attend(*tensors)


def switched_off_before_backward(program):
    def switching(attend, *tensors):
        out = program(attend, *tensors)
        sdpa_memeff.disable()
        return out

    return switching


def parameter_added_in_place(attend, *tensors):
    out = no_grad(attend, *tensors)
    return out.add_(out.new_ones((), requires_grad=True))


def output_changed_in_place(attend, *tensors):
    """Section "Errors" of docs/differences.md: an output that needs a gradient must stay as it is."""
    return no_grad(attend, *tensors).neg_()


def compiled(attend, *tensors, backend="aot_eager", dynamic=False):
    torch.compiler.reset()
    return torch.compile(attend, backend=backend, dynamic=dynamic, fullgraph=True)(*tensors)


def exported(attend, *tensors):
    return torch.export.export(attend, tensors).module()(*tensors)


def exported_before_enable(attend, *tensors):
    """Export drops a .contiguous() that PyTorch's strides made needless."""

    class Merged(torch.nn.Module):
        def forward(self, *tensors):
            out = attend(*tensors)
            return out.contiguous().view(-1).view(out.shape)

    with switched_off():
        program = torch.export.export(Merged(), tensors).module()
    return program(*tensors)


class _Layer(torch.nn.Module):
    def __init__(self, attend, q, mask):
        super().__init__()
        self.attend, self.gain = attend, torch.nn.Parameter(q.new_ones(()))
        self.register_buffer("mask", mask)

    def forward(self, q, k, v, other_mask):
        return self.attend(q * self.gain, k, v, other_mask if self.mask is None else self.mask)


def data_parallel_twice(attend, q, k, v, mask):
    """DDP rewrites a model's buffers before each forward pass. Needs a process group."""
    model = DistributedDataParallel(_Layer(attend, q, mask if _is_constant(mask) else None))
    return model(q, k, v, mask) + model(q, k, v, mask)
