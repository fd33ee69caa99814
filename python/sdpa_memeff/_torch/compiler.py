"""What torch.compile has to be told: that attention may draw random numbers, whose kernels to call, and that its
caches depend on us."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sdpa_memeff import _library
from sdpa_memeff._ops import Call, is_batch_invariant, ops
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


def _guard_on_invariance(guards: Any) -> None:
    """The shim chooses a backend at trace time, so a function needs one graph inside batch_invariant() and another
    outside."""

    def with_our_state(guard_global_state: Callable[..., None], builder: Any, guard: Any) -> None:
        guard_global_state(builder, guard)
        traced = is_batch_invariant()
        text = [f"sdpa_memeff.batch_invariant() is {'on' if traced else 'off'}"]
        builder.guard_manager.root.add_lambda_guard(lambda _: is_batch_invariant() == traced, text, guard.user_stack)

    wrap(guards.GuardBuilder, "GLOBAL_STATE", with_our_state)


DROPOUT = [
    Patch("torch._functorch.compile_utils", _never_merge_calls),
    Patch("torch._functorch.partitioners", _never_redraw_dropout),
]
CPP_WRAPPER = Patch("torch._inductor.ir", _call_through_the_dispatcher)
INVARIANCE = [
    Patch("torch._dynamo.guards", _guard_on_invariance),
    Patch("torch._dynamo", lambda dynamo: dynamo.reset_code_caches()),  # What it has compiled so far lacks that guard.
]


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
