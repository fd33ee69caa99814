"""What torch.compile has to be told: that attention may draw random numbers, whose kernels to call, and that its
caches depend on us."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._guards import CompileContext

from sdpa_memeff import _library
from sdpa_memeff._ops import Call, define, is_batch_invariant, ops, unobserved
from sdpa_memeff._torch.patches import Patch, private_names_of, wrap

aten = torch.ops.aten
_TOP_LEVEL_OPS = aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_efficient_attention_backward


def _forward_ops() -> tuple[Any, ...]:
    return ops.attention, aten._scaled_dot_product_efficient_attention, aten._efficient_attention_forward


def _never_merge_calls(compile_utils: Any) -> None:
    """The partitioner would merge two calls with equal arguments, and so their dropout."""
    compile_utils.rand_ops.extend(_forward_ops())


def _has_dropout(node: torch.fx.Node) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    return op in _forward_ops() and bool(Call.of(op, node.args).replace(**node.kwargs).dropout_p)


def _never_redraw_dropout(partitioners: Any) -> None:
    """Under an activation memory budget the partitioner may run any op again in the backward pass, but it replays
    random numbers only inside a checkpoint. Elsewhere, keep the results of a call with dropout."""
    is_checkpointed = partitioners.must_recompute

    def with_dropout_saved(choose: Callable[..., Any], graph: Any, node_info: Any, *rest: Any, **options: Any) -> Any:
        saved = dict.fromkeys(choose(graph, node_info, *rest, **options))
        for node in graph.nodes:
            if _has_dropout(node) and node not in node_info.required_bw_nodes and not is_checkpointed(node):
                saved |= dict.fromkeys(node.users)
        return list(saved)

    wrap(partitioners, "choose_saved_values_set", with_dropout_saved)


def _call_through_the_dispatcher(ir: Any) -> None:
    """AOTInductor and the C++ wrapper would call PyTorch's kernels by their C names. The CPU has no such function, and
    on a GPU it passes by ours."""

    def codegen(generate: Callable[..., Any], kernel: Any, *arguments: Any) -> Any:
        if ir.V.graph.cpp_wrapper and getattr(kernel.op_overload, "overloadpacket", None) in _TOP_LEVEL_OPS:
            kernel.use_runtime_dispatch = True
        return generate(kernel, *arguments)

    if "use_runtime_dispatch" not in ir.FallbackKernel.codegen.__code__.co_names:
        raise AttributeError("FallbackKernel.codegen does not read use_runtime_dispatch")
    wrap(ir.FallbackKernel, "codegen", codegen)


# Dynamo has a context for each frame that it compiles.
_switch_of_traced_dropout: weakref.WeakKeyDictionary[CompileContext, bool] = weakref.WeakKeyDictionary()


def _note_traced_dropout(enabled: bool) -> None:
    if context := CompileContext.try_get():
        _switch_of_traced_dropout[context] = enabled


def _traced_dropout() -> bool | None:
    """Whether the frame that is being compiled found us enabled for its dropout. None if it has none."""
    context = CompileContext.try_get()
    return _switch_of_traced_dropout.get(context) if context else None


def _key_graphs_by_what_the_shim_sees(autograd_cache: Any) -> None:
    """The caches' tag follows the switches as they stand, but a recomputation is traced under them as they stood."""

    def describe(initialize: Callable[..., None], details: Any, *arguments: Any, **options: Any) -> None:
        initialize(details, *arguments, **options)
        switches = unobserved(ops.was_enabled), _traced_dropout(), is_batch_invariant()
        if any(switches):
            details.sdpa_memeff = switches, _library.fingerprint()

    wrap(autograd_cache.AOTAutogradCacheDetails, "__init__", describe)


def _guard_on(what: str, as_traced: Callable[[], bool | None], as_now: Callable[[], bool], guards: Any) -> None:
    """The shim chooses a backend at trace time, so a function needs a graph for each state of what it went by."""

    def with_our_state(guard_global_state: Callable[..., None], builder: Any, guard: Any) -> None:
        guard_global_state(builder, guard)
        if (traced := as_traced()) is not None:
            text = [f"{what} is {'on' if traced else 'off'}"]
            builder.guard_manager.root.add_lambda_guard(lambda _: as_now() == traced, text, guard.user_stack)

    wrap(guards.GuardBuilder, "GLOBAL_STATE", with_our_state)


def _guarded_on(what: str, as_traced: Callable[[], bool | None], as_now: Callable[[], bool]) -> list[Patch]:
    """Adds the guard, and drops what has been compiled without it."""
    return [
        Patch("torch._dynamo.guards", partial(_guard_on, what, as_traced, as_now)),
        Patch("torch._dynamo", lambda dynamo: dynamo.reset_code_caches()),
    ]


DROPOUT = [
    Patch("torch._functorch.compile_utils", _never_merge_calls),
    Patch("torch._functorch.partitioners", _never_redraw_dropout),
]
# The two passes of a checkpoint may run different graphs, or a graph and eager code, and must drop the same scores.
RECOMPUTATION = [
    *_guarded_on("for dropout, sdpa_memeff", _traced_dropout, lambda: unobserved(ops.switch_for_dropout)),
    Patch("torch._functorch._aot_autograd.autograd_cache", _key_graphs_by_what_the_shim_sees),
]
CPP_WRAPPER = Patch("torch._inductor.ir", _call_through_the_dispatcher)
INVARIANCE = _guarded_on("sdpa_memeff.batch_invariant()", is_batch_invariant, is_batch_invariant)


@contextlib.contextmanager
def separate_caches(batch_invariant: bool) -> Iterator[None]:
    """The shim runs at trace time, unknown to the keys of torch.compile's caches, so we add to their tag."""
    config: Any = torch.compiler.config
    suffix = f"+sdpa_memeff{'_invariant' * batch_invariant}{_library.fingerprint()}"
    # In torch 2.14 an assignment reaches only this thread, so change the value that every thread falls back to.
    with private_names_of("torch.compiler.config"):
        entry = config._config["cache_key_tag"]
        fallback = entry.env_value_default
        entry.env_value_default = (fallback if isinstance(fallback, str) else entry.default) + suffix
    if suffix not in config.cache_key_tag:
        config.cache_key_tag += suffix
    try:
        yield
    finally:
        entry.env_value_default = fallback
        if suffix in config.cache_key_tag:
            config.cache_key_tag = config.cache_key_tag.replace(suffix, "")


def register(library: torch.library.Library) -> None:
    define(library, "traced_dropout(bool enabled) -> ()", _note_traced_dropout)
