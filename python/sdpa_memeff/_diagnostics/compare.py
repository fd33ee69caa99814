"""Replays recorded calls with and without us.

A replay has the first such call's own mask and bias, since their contents decide what can be skipped, and random Q, K
and V in that call's memory layout.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_memeff._attention import attend
from sdpa_memeff._diagnostics.explain import DIRECT, OURS
from sdpa_memeff._diagnostics.measure import median_ms, peak_mib, relative_error
from sdpa_memeff._diagnostics.record import Arguments, Call, Recording, format_table
from sdpa_memeff._structure import Structure
from sdpa_memeff._switch import disable, enabled
from sdpa_memeff.masks import causal

MAX_KEPT_BYTES = 4 << 30  # Of host memory, for the masks of all the distinct calls.


@dataclasses.dataclass(frozen=True)
class SavedTensor:
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # Only as much of it as decides the alignment.
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    memory: Tensor | None  # On the host. Without it, the replay is random.

    @staticmethod
    def of(tensor: Tensor, keep_values: bool) -> "SavedTensor":
        offset, memory = int(tensor.storage_offset()) % 16, None
        if keep_values:
            span = offset + _span(tensor.shape, tensor.stride())
            memory = tensor.detach().as_strided([span], [1], tensor.storage_offset() - offset).to("cpu", copy=True)
        trains = tensor.requires_grad and torch.is_grad_enabled()
        return SavedTensor(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.device, trains, memory)

    def restore(self) -> Tensor:
        if self.memory is None:
            memory = torch.randn(self.offset + _span(self.shape, self.strides), dtype=self.dtype, device=self.device)
        else:
            memory = self.memory.to(self.device, copy=True)
        return memory.as_strided(self.shape, self.strides, self.offset).detach().requires_grad_(self.requires_grad)


class ComparingRecording(Recording):
    """A recording that keeps what it needs to make each distinct call again."""

    def __init__(self) -> None:
        super().__init__()
        self._replays: dict[Call, Callable[[], Arguments] | str] = {}  # A string says why there is none.
        self._kept_bytes = 0

    def _add(self, call: Call, arguments: Arguments) -> None:
        super()._add(call, arguments)
        if not callable(self._replays.get(call)):
            self._replays[call] = self._save(arguments)

    def _save(self, arguments: Arguments) -> Callable[[], Arguments] | str:
        if arguments.traced:
            return "it is in compiled code"
        if not all(_is_ordinary(t) for t in arguments.tensors):
            return "its tensors are not ordinary ones"
        if arguments.query.is_cuda and torch.cuda.is_current_stream_capturing():
            return "it is in a CUDA graph"
        size = sum(_span(t.shape, t.stride()) * t.element_size() for t in arguments.tensors[3:])
        if self._kept_bytes + size > MAX_KEPT_BYTES:
            return f"the masks kept would pass {MAX_KEPT_BYTES >> 30} GiB"
        self._kept_bytes += size
        saved: dict[str, Any] = {
            name: SavedTensor.of(item, name in ("mask", "bias")) if isinstance(item, Tensor) else item
            for name, item in vars(arguments).items()
        }
        return lambda: Arguments(**{name: _restore(item) for name, item in saved.items()})

    def compare(self, limit: int) -> str:
        """A table of the most frequent calls. It leaves the backend disabled."""
        disable()
        chosen = self.calls.most_common(limit)
        rows, notes, totals = [], [], [0.0, 0.0]
        for index, (call, count) in enumerate(chosen, 1):
            print(f"[{index}/{len(chosen)}] replaying {call.description}", file=sys.stderr, flush=True)
            replay = self._replays[call]
            try:
                if isinstance(replay, str):
                    raise RuntimeError(replay)
                times, peaks, difference = _compare_one(call, replay())
            except (RuntimeError, TypeError, ValueError) as error:
                notes.append(f"Not compared: {call.description}: {str(error).splitlines()[0]}")
                continue
            totals = [total + count * ms for total, ms in zip(totals, times)]
            figures = [*(f"{ms:.3f}" for ms in times), f"{times[0] / times[1]:.2f}x", *(f"{mib:.1f}" for mib in peaks)]
            rows.append([str(count), *figures, f"{difference:.1e}", call.backend, call.description])
        if len(self.calls) > len(chosen):
            notes.append(f"Not compared: {len(self.calls) - len(chosen)} rarer shapes; --limit takes more.")
        if not rows:
            return "\n".join(notes)
        header = ["calls", "ms off", "ms on", "speed-up", "MiB off", "MiB on", "difference", "backend", "shape"]
        summary = "These calls in all: {:.1f} ms on stock PyTorch, {:.1f} ms with sdpa_memeff.".format(*totals)
        return "\n".join([format_table(header, rows), summary, *notes])


def _compare_one(call: Call, arguments: Arguments) -> tuple[list[float], list[float], float]:
    """Times and peak memories, stock's first, and the relative difference of the results without dropout."""
    device, leaves = arguments.query.device, [t for t in arguments.tensors if t.requires_grad]
    grad = torch.randn_like(_through_sdpa(arguments, 0.0)) if leaves else None

    def measure(run: Callable[[Arguments, float], Tensor]) -> tuple[float, float, list[Tensor]]:
        def step(dropout_p: float) -> list[Tensor]:
            out = run(arguments, dropout_p)
            return [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

        recorded = functools.partial(step, arguments.options["dropout_p"])
        return median_ms(recorded, device), peak_mib(recorded, device), [t.detach() for t in step(0.0)]

    stock_ms, stock_mib, expected = measure(_through_sdpa)
    # Forced, because without its dropout or the script's flags a call that we took might go elsewhere.
    with enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if call.backend == OURS else contextlib.nullcontext():
        our_ms, our_mib, results = measure(_through_attention if call.reason == DIRECT else _through_sdpa)
    return [stock_ms, our_ms], [stock_mib, our_mib], relative_error(results, expected)


def _through_attention(a: Arguments, dropout_p: float) -> Tensor:
    return attend(a.query, a.key, a.value, a.mask, a.bias, a.is_causal, a.options | {"dropout_p": dropout_p})[0]


def _through_sdpa(a: Arguments, dropout_p: float) -> Tensor:
    """Whatever `attention` took apart is written out as the one mask that PyTorch accepts.

    PyTorch raises for an option that it lacks, and the call is then not compared.
    """
    mask, is_causal, where = a.mask, a.is_causal, (a.query.size(-2), a.key.size(-2), a.query.device)
    if isinstance(mask, Structure):
        mask = mask.materialize(*where)
    if is_causal and (mask is not None or a.bias is not None):
        visible, is_causal = causal().materialize(*where), False
        mask = visible if mask is None else mask.where(visible, False if mask.dtype == torch.bool else -torch.inf)
    if a.bias is not None:
        mask = (a.bias if mask is None else a.bias.where(mask, -torch.inf)).to(a.query.dtype)
    options = {name: option for name, option in a.options.items() if option is not None}
    options["dropout_p"] = dropout_p
    options["enable_gqa"] &= not a.query.shape[-3:-2] == a.key.shape[-3:-2] == a.value.shape[-3:-2]
    return F.scaled_dot_product_attention(a.query, a.key, a.value, mask, is_causal=is_causal, **options)


def _restore(item: Any) -> Any:
    return item.restore() if isinstance(item, SavedTensor) else item


def _is_ordinary(tensor: Tensor) -> bool:
    wrapped = tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device.type in ("cpu", "cuda") and not wrapped


def _span(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if shape.numel() else 0
