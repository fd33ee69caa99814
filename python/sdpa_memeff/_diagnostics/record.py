"""Counts attention calls by shape, with who took them and why."""

import collections
import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff import _attention, _library, _ops
from sdpa_memeff._attention import Mask
from sdpa_memeff._diagnostics.explain import DIRECT, OURS, stock_backend
from sdpa_memeff._torch.autocast import autocast, autocast_bias

MAX_ROWS = 40
_INTEGER = re.compile(r"(?<![\d.])(\d+)(?![\d.])")
_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


@dataclasses.dataclass(frozen=True)
class Arguments:
    """One call, while it is being made."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Mask
    bias: Tensor | None
    is_causal: bool
    options: dict[str, Any]  # dropout_p, scale and the like.
    batch_invariant: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        given = self.query, self.key, self.value, self.mask, self.bias, *self.options.values()
        return [t for t in given if isinstance(t, Tensor)]

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors)

    @property
    def traced(self) -> bool:
        return torch._guards.detect_fake_mode(self.tensors) is not None

    def __str__(self) -> str:
        query, key, value = (_shape(t) for t in (self.query, self.key, self.value))
        parts = [f"{self.query.device.type} {_dtype(self.query)} q {query}"]
        parts += [f"kv {key}"] if key == value else [f"k {key}", f"v {value}"]
        if (table := self.options.get("block_table")) is not None:
            parts.append(f"page table {_shape(table)}")
        for name, mask in (("mask", self.mask), ("bias", self.bias)):
            if isinstance(mask, Tensor):
                parts.append(f"{_dtype(mask)} {name} {_shape(mask)}")
            elif mask is not None:
                parts.append(f"{name} {mask!r}")
        dropout_p, softcap = self.options["dropout_p"], self.options.get("softcap", 0)
        flags = {
            "causal": self.is_causal,
            f"softcap {softcap:g}": softcap,
            "slopes": "alibi_slopes" in self.options,
            "sinks": "sinks" in self.options,
            f"dropout {dropout_p:g}": dropout_p,
            "training": self.trains,
            "deterministic": self.options.get("deterministic"),
            "batch-invariant": self.batch_invariant,
        }
        return ", ".join(parts + [flag for flag, present in flags.items() if present])


@dataclasses.dataclass(frozen=True)
class Call:
    """The calls that a recording counts together."""

    description: str
    backend: str
    reason: str
    _widths: str = dataclasses.field(default="", repr=False, compare=False)  # The heads and their dims.


class Group(collections.Counter[Call]):
    """Calls that differ only in their lengths and batch sizes, each by less than a factor of 2.

    Generation makes a new shape for every token, and so may a training step.
    """

    @classmethod
    def all_of(cls, calls: collections.Counter[Call]) -> list["Group"]:
        """The most frequent first."""
        groups: dict[tuple[str, ...], Group] = collections.defaultdict(cls)
        for call, count in calls.items():
            octaves = _INTEGER.sub(lambda number: str((int(number[0]) - 1).bit_length()), call.description)
            groups[octaves, call._widths, call.backend, call.reason][call] = count
        return sorted(groups.values(), key=cls.total, reverse=True)

    @property
    def summary(self) -> Call:
        """Its description has a range wherever theirs differ."""

        def span(words: tuple[str, ...]) -> str:
            return words[0] if len(set(words)) == 1 else f"({min(words, key=int)}..{max(words, key=int)})"

        columns = zip(*(_INTEGER.split(call.description) for call in self))
        return dataclasses.replace(next(iter(self)), description="".join(map(span, columns)))


class Recording:
    """What `record` yields. Print it for a table."""

    def __init__(self) -> None:
        self.calls: collections.Counter[Call] = collections.Counter()
        self._traced = False

    @property
    def taken(self) -> int:
        """How many calls ran on our kernels."""
        return sum(count for call, count in self.calls.items() if call.backend == OURS)

    @property
    def passed_on(self) -> int:
        """How many calls went to PyTorch's backends."""
        return self.calls.total() - self.taken

    def _add(self, call: Call, arguments: Arguments) -> None:
        self.calls[call] += 1
        self._traced |= arguments.traced

    def __str__(self) -> str:
        if not self.calls:
            return (
                "sdpa_memeff TOOK NO CALLS: nothing called scaled_dot_product_attention in this process.\n"
                'Look for attn_implementation="eager", need_weights=True, or another attention library.'
            )
        groups = Group.all_of(self.calls)
        listed = [(group.summary, group.total()) for group in groups[:MAX_ROWS]]
        rows = [[str(count), call.backend, call.description, call.reason] for call, count in listed]
        lines = [format_table(["calls", "backend", "shape", "why"], rows)]
        if len(groups) > len(listed):
            lines.append(f"... and {len(groups) - len(listed)} rarer shapes")
        if self._traced:
            lines.append("Compiled code is counted each time it is traced, not each time it runs.")
        if self.taken:
            lines.append(f"sdpa_memeff took {self.taken} of {self.calls.total()} attention calls.")
        else:
            others = " and ".join(sorted({call.backend for call in self.calls}))
            lines.append(f"sdpa_memeff TOOK NO CALLS: all {self.passed_on} went to {others}.")
        return "\n".join(lines)


_lock = threading.RLock()
_active: list[Recording] = []


def record() -> contextlib.AbstractContextManager[Recording]:
    """Records the attention calls that any thread makes inside the block. It does not enable the backend."""
    return record_into(Recording())


@contextlib.contextmanager
def record_into(recording: Recording) -> Iterator[Recording]:
    _library.require()
    with _lock:
        _active.append(recording)
        _listen()
    try:
        yield recording
    finally:
        with _lock:
            _active.remove(recording)
            _listen()


def _listen() -> None:
    _ops.set_observer(_on_sdpa if _active else None)
    _attention.observers[:] = [_on_attention] if _active else []


def _on_sdpa(*observed: Any) -> None:
    *call, ours, reason = observed
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    options = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": enable_gqa}
    arguments = Arguments(query, key, value, mask, None, is_causal, options)
    _publish(arguments, OURS if ours else "PyTorch" if arguments.traced else stock_backend(*call), reason)


def _on_attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask, bias: Tensor | None, *rest: Any) -> None:
    query, key, value = map(autocast, (query, key, value))  # The shim sees a call after autocast; this is before it.
    _publish(Arguments(query, key, value, mask, autocast_bias(bias), *rest), OURS, DIRECT)


def _publish(arguments: Arguments, backend: str, reason: str) -> None:
    arguments = dataclasses.replace(arguments, batch_invariant=_ops.is_batch_invariant())
    shapes = (_shape(t).split("x") for t in (arguments.query, arguments.key, arguments.value))
    call = Call(str(arguments), backend, reason, str([(sizes[-3:-2], sizes[-1]) for sizes in shapes]))
    with _lock:
        for recording in _active:
            recording._add(call, arguments)


def _shape(tensor: Tensor) -> str:
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape))


def _dtype(tensor: Tensor) -> str:
    return _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))


def format_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
