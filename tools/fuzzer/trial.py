"""Runs one case several times, and judges each result against the reference."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from fuzzer import calls, invariance, memory
from fuzzer.cases import Case
from fuzzer.inputs import make_inputs
from fuzzer.reference import Exact, Reference
from sdpa_memeff import _ops

# In standard deviations of the reference's model. A run judges billions of elements and millions of rows, and a row's
# errors may all follow from one rounding.
ELEMENT_LIMIT, ROW_LIMIT, WHOLE_LIMIT = 8.0, 5.0, 2.0

Results = dict[str, Tensor]


@dataclasses.dataclass
class Outcome:
    faults: list[str] = dataclasses.field(default_factory=list)
    skipped: str = ""  # Why the case was not judged.
    shares: dict[tuple[str, str], float] = dataclasses.field(default_factory=dict)  # Of each limit, for each result.
    kernels: set[str] = dataclasses.field(default_factory=set)

    @property
    def passed(self) -> bool:
        return not self.faults and not self.skipped


def judge(case: Case, name: str, got: Tensor, exact: Exact, outcome: Outcome) -> None:
    if got.shape != exact.value.shape:
        outcome.faults.append(f"{name} has shape {list(got.shape)}, not {list(exact.value.shape)}")
        return
    errors = (got - exact.value).square_().masked_fill_(got == exact.value, 0).nan_to_num_(math.inf, math.inf)
    variance = exact.variance
    if name == "lse":
        errors, variance = errors[..., None], variance[..., None]
    row_variance = variance.mean(-1, keepdim=True).clamp_(min=1e-200)
    rows = errors.mean(-1, keepdim=True) / row_variance
    elements = errors.div_(variance + row_variance / 100)  # No element is held to far less than the rest of its row.
    independent_rows = min(rows.numel(), case.batch * case.heads * min(case.queries, case.keys))
    limits = ELEMENT_LIMIT, ROW_LIMIT, WHOLE_LIMIT + (ROW_LIMIT - WHOLE_LIMIT) / math.sqrt(independent_rows)
    sizes = torch.stack([elements.amax(), rows.amax(), rows.mean()]).sqrt().tolist()
    shares = {kind: size / limit for kind, size, limit in zip(("element", "row", "whole"), sizes, limits)}
    for kind, share in shares.items():
        outcome.shares[name, kind] = max(share, outcome.shares.get((name, kind), 0))
    if max(shares.values()) > 1:
        index = tuple(map(int, torch.unravel_index(elements.argmax().cpu(), got.shape)))
        wrong_rows = int(((rows > ROW_LIMIT**2) | (elements > ELEMENT_LIMIT**2)).any(-1).sum())
        outcome.faults.append(
            f"{name} is wrong in {wrong_rows} of {rows.numel()} rows, with {got[index]:.6g} for "
            f"{exact.value[index]:.6g} at {list(index)}; times the limit: "
            + ", ".join(f"{kind} {share:.3g}" for kind, share in shares.items())
        )


def _captured(call: Callable[[], Results]) -> Callable[[], Results]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> Results:
        for result in results.values():
            result.fill_(torch.nan)
        graph.replay()
        return {name: result.clone() for name, result in results.items()}

    return replay


@contextlib.contextmanager
def _tracing(kernels: set[str]) -> Iterator[None]:
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        yield
        torch.cuda.synchronize()
    kernels.update(event.name for event in recording.events() if "sdpa_memeff::" in event.name)


def _repeat(case: Case, call: Callable[[], Results], device: str, outcome: Outcome, trace: bool) -> list[Results]:
    """Once, and then in a row with no wait in between, so that one call's kernels meet the next one's."""

    def seeded(run: Callable[[], Results]) -> Results:
        if case.dropout:
            torch.manual_seed(case.seed)
        return run()

    if device == "cuda":
        memory.poison_free_gpu_memory()
    before = _ops.launches()
    with _tracing(outcome.kernels) if trace and device == "cuda" else contextlib.nullcontext():
        first = seeded(call)
    forwards, backwards = (now - then for now, then in zip(_ops.launches(), before))
    if any(queries and keys for queries, keys in case.split) and not (forwards and (backwards or not case.grads)):
        outcome.faults.append(f"our kernels ran {forwards} forward and {backwards} backward passes")
    if device == "cpu":
        return [first, seeded(call)]
    again = _captured(call) if case.graph else call
    memory.poison_free_gpu_memory()
    return [first, *(seeded(again) for _ in range(3))]


def _try(case: Case, device: str, trace: bool) -> Outcome:
    outcome, inputs = Outcome(), make_inputs(case, device)
    call = calls.Call(case, inputs)
    with calls.settings(case):
        if not call.is_ours():
            return Outcome(skipped="left to PyTorch")
        runs = _repeat(case, call, device, outcome, trace)
        if case.invariant:
            outcome.faults += invariance.faults(case, inputs, runs[0])
    if call.cache and not call.cache.holds_every_key_and_no_more():
        outcome.faults.append("the cache does not hold what it should after the call")
    kept = calls.kept_by_dropout(case, device) if case.dropout else None
    for name, exact in Reference(case, inputs, kept).compute().items():
        first, *others = (run.pop(name) for run in runs)
        differing = [other for other in others if not torch.equal(other, first)]
        known = len(outcome.faults)
        for got in (first, *differing):
            if len(outcome.faults) == known:
                judge(case, name, got, exact, outcome)
        must_repeat = name in ("out", "lse") or case.deterministic or device == "cpu"
        if differing and must_repeat and not first.isnan().any():
            count = int((differing[0] != first).sum())
            outcome.faults.append(f"{name} differs in {len(differing)} of {len(others)} repeats, in {count} elements")
    return outcome


def run_case(case: Case, device: str, trace: bool = False) -> Outcome:
    """`trace` asks for the names of the GPU's kernels."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sdpa_memeff: an additive attention mask|.*Profiler clears events")
            return _try(case, device, trace)
    except torch.OutOfMemoryError:
        return Outcome(skipped="out of memory")
    finally:
        if device == "cuda" and torch.cuda.memory_reserved() > 4 << 30:
            torch.cuda.empty_cache()
