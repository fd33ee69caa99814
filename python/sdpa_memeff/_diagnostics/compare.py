"""Replays recorded calls with and without us.

A replay has the first such call's own mask, bias and lengths, since their contents decide what can be skipped, and
random Q, K and V in that call's memory layout.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_memeff import _ops
from sdpa_memeff._attention import attend, separate
from sdpa_memeff._diagnostics.explain import DIRECT, OURS
from sdpa_memeff._diagnostics.measure import median_ms, peak_mib, relative_error
from sdpa_memeff._diagnostics.record import Arguments, Call, Group, Recording, format_table
from sdpa_memeff._structure import Structure
from sdpa_memeff._switch import batch_invariant, disable, enabled
from sdpa_memeff.masks import causal

MAX_KEPT_BYTES = 4 << 30  # Of host memory, for the masks of all the distinct calls.
_BEYOND_SDPA = {"softcap", "alibi_slopes", "sinks", "block_table"}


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


class Replay(NamedTuple):
    restore: Callable[[], Arguments]
    size: int  # Its work is about proportional to this.


class ComparingRecording(Recording):
    """A recording that keeps what it needs to make each distinct call that we took again."""

    def __init__(self) -> None:
        super().__init__()
        self._replays: dict[Call, Replay] = {}
        self._obstacles: dict[Call, str] = {}  # Why there is none.
        self._kept_bytes = 0

    def _add(self, call: Call, arguments: Arguments) -> None:
        super()._add(call, arguments)
        if call.backend != OURS or call in self._replays:
            return
        kept: list[Tensor] = []
        _mapped(arguments, lambda _: None, kept.append)
        if obstacle := self._obstacle(arguments, kept):
            self._obstacles[call] = obstacle
            return
        self._kept_bytes += _bytes(kept)
        saved = _mapped(arguments, *(functools.partial(SavedTensor.of, keep_values=keep) for keep in (False, True)))
        restore = functools.partial(_mapped, saved, SavedTensor.restore, SavedTensor.restore)
        self._replays[call] = Replay(restore, arguments.query.numel() * arguments.key.size(-2))

    def _obstacle(self, arguments: Arguments, kept: list[Tensor]) -> str | None:
        if arguments.traced:
            return "it is in compiled code"
        if not all(_is_ordinary(t) for t in (*arguments.tensors, *kept)):
            return "its tensors are not ordinary ones"
        if arguments.query.is_cuda and torch.cuda.is_current_stream_capturing():
            return "it is in a CUDA graph"
        if self._kept_bytes + _bytes(kept) > MAX_KEPT_BYTES:
            return f"the masks kept would pass {MAX_KEPT_BYTES >> 30} GiB"
        return None

    def _typical(self, group: Group) -> Arguments:
        """The call whose size is nearest to the mean."""
        calls = [call for call in group if call in self._replays]
        if not calls:
            raise RuntimeError(self._obstacles[next(iter(group))])
        mean = sum(group[call] * self._replays[call].size for call in calls) / sum(group[call] for call in calls)
        return min((self._replays[call] for call in calls), key=lambda replay: abs(replay.size - mean)).restore()

    def compare(self, limit: int) -> str:
        """A table of the most frequent calls that we took, and the time saved."""
        groups = [group for group in Group.all_of(self.calls) if group.summary.backend == OURS]
        rows, notes, stock_ms, our_ms = [], [], 0.0, 0.0
        for index, group in enumerate(groups[:limit], 1):
            call, count = group.summary, group.total()
            print(f"[{index}/{min(len(groups), limit)}] replaying {call.description}", file=sys.stderr, flush=True)
            try:
                stock, ours, difference = compare_one(self._typical(group), is_direct=call.reason == DIRECT)
            except (RuntimeError, TypeError, ValueError) as error:
                notes.append(f"Not compared: {call.description}: {str(error).splitlines()[0]}")
                continue
            stock_ms, our_ms = stock_ms + count * stock.ms, our_ms + count * ours.ms
            times = f"{stock.ms:.3f}", f"{ours.ms:.3f}", f"{stock.ms / ours.ms:.2f}x"
            rows.append(
                [str(count), *times, f"{stock.mib:.1f}", f"{ours.mib:.1f}", f"{difference:.1e}", call.description]
            )
        if len(groups) > limit:
            notes.append(f"Not compared: {len(groups) - limit} rarer shapes; --limit takes more.")
        if not rows:
            return "\n".join(notes)
        header = ["calls", "ms off", "ms on", "speed-up", "MiB off", "MiB on", "difference", "shape"]
        totals = f"These calls in all: {stock_ms:.1f} ms on stock PyTorch, {our_ms:.1f} ms with sdpa_memeff."
        verdict = f"Time {'saved' if our_ms <= stock_ms else 'lost'}: {abs(stock_ms - our_ms):.1f} ms."
        return "\n".join([format_table(header, rows), *notes, f"{totals} {verdict}"])


class Cost(NamedTuple):
    ms: float
    mib: float


@contextlib.contextmanager
def stock_pytorch() -> Iterator[None]:
    """Also where the environment asks for batch invariance, under which PyTorch's own kernels may not run."""
    with enabled():  # For its end, which puts the switch back.
        was_invariant = _ops.ops.set_batch_invariant(False)
        disable()
        try:
            yield
        finally:
            _ops.ops.set_batch_invariant(was_invariant)


def compare_one(arguments: Arguments, is_direct: bool) -> tuple[Cost, Cost, float]:
    """On stock PyTorch and on our kernels, and the relative difference of the results without dropout.

    `is_direct` says that the call did not come through PyTorch's function.
    """
    device, leaves = arguments.query.device, [t for t in arguments.tensors if t.requires_grad]
    needs_more = _BEYOND_SDPA & arguments.options.keys()
    on_stock = _through_sdpa if not is_direct else _on_pytorch if needs_more else _as_sdpa

    def measure(run: Callable[[Arguments, float], Tensor]) -> tuple[Cost, list[Tensor]]:
        def step(dropout_p: float) -> list[Tensor]:
            out = run(arguments, dropout_p)
            return [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())]

        recorded = functools.partial(step, arguments.options["dropout_p"])
        return Cost(median_ms(recorded, device), peak_mib(recorded, device)), [t.detach() for t in step(0.0)]

    with stock_pytorch():
        grad = torch.randn_like(on_stock(arguments, 0.0)) if leaves else None
        stock, expected = measure(on_stock)
    # Forced, because without its dropout or the script's flags a call that we took might go elsewhere.
    invariance = batch_invariant() if arguments.batch_invariant else contextlib.nullcontext()
    with enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), invariance:
        ours, results = measure(_through_attention if is_direct else _through_sdpa)
    return stock, ours, relative_error(results, expected)


def _through_sdpa(a: Arguments, dropout_p: float) -> Tensor:
    mask: Any = a.mask
    options: dict[str, Any] = a.options | {"dropout_p": dropout_p}
    return F.scaled_dot_product_attention(a.query, a.key, a.value, mask, is_causal=a.is_causal, **options)


def _through_attention(a: Arguments, dropout_p: float) -> Tensor:
    return attend(a.query, a.key, a.value, a.mask, a.bias, a.is_causal, a.options | {"dropout_p": dropout_p})[0]


def _as_sdpa(a: Arguments, dropout_p: float) -> Tensor:
    """Whatever `attention` took apart is written out as the one mask that PyTorch accepts."""
    mask, is_causal, where = a.mask, a.is_causal, (a.query.size(-2), a.key.size(-2), a.query.device)
    if isinstance(mask, Structure):
        mask = mask.materialize(*where)
    if is_causal and (mask is not None or a.bias is not None):
        visible, is_causal = causal().materialize(*where), False
        mask = visible if mask is None else mask & visible
    if a.bias is not None:
        mask = (a.bias if mask is None else a.bias.where(mask, -torch.inf)).to(a.query.dtype)
    is_grouped = not a.query.shape[-3:-2] == a.key.shape[-3:-2] == a.value.shape[-3:-2]
    added = (None,) * (4 - a.query.dim())  # PyTorch's fused kernels want four dimensions.
    query, key, value = (t[added] for t in (a.query, a.key, a.value))
    options = {"scale": a.options["scale"], "enable_gqa": a.options["enable_gqa"] and is_grouped}
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)[(0,) * len(added)]


def _on_pytorch(a: Arguments, dropout_p: float) -> Tensor:
    """As on a device that lacks our kernels."""
    structure, mask = separate(a.mask, a.is_causal)
    options = {"mask": mask, **structure._op_arguments(a.query, a.key, a.bias is not None, "alibi_slopes" in a.options)}
    options |= a.options | {"bias": a.bias, "dropout_p": dropout_p, "deterministic": False}
    return torch.ops.sdpa_memeff.attend(a.query, a.key, a.value, **options, on_pytorch=True)[0]


def _mapped(a: Arguments, of_qkv: Callable[[Any], Any], of_others: Callable[[Any], Any]) -> Arguments:
    """With each tensor or SavedTensor replaced, also inside a mask object."""

    def other(item: Any) -> Any:
        if isinstance(item, Structure):
            return item._map(of_others)
        return of_others(item) if isinstance(item, Tensor | SavedTensor) else item

    query, key, value = map(of_qkv, (a.query, a.key, a.value))
    options = {name: other(option) for name, option in a.options.items()}
    return Arguments(query, key, value, other(a.mask), other(a.bias), a.is_causal, options, a.batch_invariant)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(_span(t.shape, t.stride()) * t.element_size() for t in tensors)


def _is_ordinary(tensor: Tensor) -> bool:
    wrapped = tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device.type in ("cpu", "cuda") and not wrapped


def _span(shape: torch.Size, strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if shape.numel() else 0
