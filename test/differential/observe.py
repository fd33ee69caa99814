"""Runs a program under PyTorch's default flags, disabled and then enabled, and compares all that a caller can see.

Each exception to "the same" names its section of docs/differences.md.
"""

import dataclasses
import warnings

import torch
from drawn_calls import Attend
from hypothesis import Phase, given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff import _ops
from support.compare import TOLERANCE, measure


@dataclasses.dataclass
class Observation:
    tensors: dict = dataclasses.field(default_factory=dict)  # "out", and the gradients "dq", "dk", "dv" and "dm".
    warnings: set = dataclasses.field(default_factory=set)
    error: Exception | None = None
    inputs: list = dataclasses.field(default_factory=list)
    grad_out: torch.Tensor | None = None
    ours: bool = False


def observe(program, call, device):
    seen, launches = Observation(inputs=call.tensors(device)), _ops.launches()
    torch.set_warn_always(True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            out = seen.tensors["out"] = program(Attend(call), *seen.inputs)
            if out.requires_grad:
                generator = torch.Generator(device).manual_seed(1)
                seen.grad_out = torch.randn(out.shape, dtype=out.dtype, device=device, generator=generator)
                out.backward(seen.grad_out)
        except Exception as error:
            seen.error = error
    torch.set_warn_always(False)
    seen.tensors |= {f"d{name}": t.grad for name, t in zip("qkvm", seen.inputs) if getattr(t, "grad", None) is not None}
    seen.warnings = {f"{warning.category.__name__}: {warning.message}" for warning in caught}
    seen.ours = _ops.launches()[0] > launches[0]
    return seen


def _form(tensor):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]
    return tuple(tensor.shape), strides, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()


def _assert_same_values(ours, stock):
    """Section "Precision and repeatability". Both are rounded, and a gradient may be zero but for its rounding."""
    dtypes = [t.dtype for t in (ours.inputs[0], ours.tensors["out"])]
    limit = max(TOLERANCE[dtype] for dtype in dtypes)
    for name, want in stock.tensors.items():
        if want.numel():
            error = measure(ours.tensors[name], want, floor=0.1 if name in ("out", "dv") else 1.0)
            assert error.rms <= 2 * limit.rms and error.peak <= 2 * limit.peak, f"{name}: {error}"


def _assert_one_dropout_mask(seen):
    """Section "Dropout". The output is linear in V, so <out, dO> is <V, dV> if both passes dropped the same scores."""
    assert [name for name, tensor in seen.tensors.items() if not tensor.isfinite().all()] == []
    if "dv" in seen.tensors:
        out, v = seen.tensors["out"], seen.inputs[2]
        forward, backward = out.double() * seen.grad_out, v.double() * seen.tensors["dv"]
        rounding = max(TOLERANCE[t.dtype].peak for t in (out, v)) * (forward.norm() + backward.norm())
        assert (forward.sum() - backward.sum()).abs() <= rounding, "the passes dropped different scores"


def _observe_both(program, call, device):
    assert not sdpa_memeff.is_enabled()
    stock = observe(program, call, device)
    with sdpa_memeff.enabled():
        ours = observe(program, call, device)
    # Section "Warnings". PyTorch gives some of its own only once, and so only in the first run.
    assert {text for text in ours.warnings - stock.warnings if "is not aligned" not in text} == set()
    return stock, ours


def _assert_same_error(ours, stock):
    """Section "Errors". PyTorch lets an IndexError escape where it looks at a dimension that is not there."""
    allowed = {type(stock.error), RuntimeError} if isinstance(stock.error, IndexError) else {type(stock.error)}
    assert type(ours.error) in allowed, f"{ours.error!r}, but PyTorch raises {stock.error!r}"


def assert_both_refuse(program, call, device):
    stock, ours = _observe_both(program, call, device)
    assert stock.error is not None
    _assert_same_error(ours, stock)


def assert_same(program, call, device):
    """Returns whether our kernels ran."""
    stock, ours = _observe_both(program, call, device)
    if ours.error and not stock.error:
        raise ours.error
    if ours.error:
        _assert_same_error(ours, stock)
    if stock.error:  # Section "Errors": we may take a call that PyTorch refuses.
        return ours.ours

    our_forms, stock_forms = ({name: _form(t) for name, t in seen.tensors.items()} for seen in (ours, stock))
    assert our_forms == stock_forms, f"{our_forms}, but PyTorch gives {stock_forms}"
    if call.dropout_p and ours.ours:
        _assert_one_dropout_mask(ours)
    elif ours.ours and (call.empty_rows or call.mask == "fp32"):  # PyTorch's backends disagree, and math is right.
        with sdpa_kernel(SDPBackend.MATH):
            _assert_same_values(ours, observe(program, call, device))
    else:
        _assert_same_values(ours, stock)
    return ours.ours


def assert_same_on_drawn_calls(program, calls, device, examples):
    taken = []

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(calls)
    def compare(call):
        taken.append(assert_same(program, call, device))

    compare()
    assert sum(taken) >= len(taken) / 2, f"only {sum(taken)} of {len(taken)} calls were ours"
