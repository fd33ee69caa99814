"""The private ops share one list of arguments, and Python code that works out scores refuses those that it lacks."""

import pytest
import torch

from sdpa_memeff import _fallback, _ops, attention
from sdpa_memeff._torch import tangents

NAMES = list(_ops.defaults_of(_ops.ops.attention.default))
Q = torch.ones(1, 1, 4, 8)


@pytest.mark.parametrize("op", ["attend", "attention_backward", "attention_on_pytorch", "derive_attention_backward"])
def test_each_private_op_ends_with_the_list(op):
    assert list(_ops.defaults_of(getattr(_ops.ops, op).default))[-len(NAMES) :] == NAMES


@pytest.mark.parametrize(("name", "value"), [("scale", 0.5), ("dropout_p", 0.5), ("bias", torch.zeros(4, 8)[:, :4])])
def test_an_unknown_argument_is_refused_unless_it_has_its_default(monkeypatch, name, value):
    def with_a_tangent(**options):
        return torch.func.jvp(lambda q: attention(q, Q, Q, **options), (Q,), (Q,))

    def on_pytorch(**options):
        return _ops.ops.attend(Q, Q, Q, **options, enable_gqa=False, on_pytorch=True)

    for module, run in ((tangents, with_a_tangent), (_fallback, on_pytorch)):
        run(**{name: value})
        monkeypatch.setattr(module, "_KNOWN_ARGUMENTS", set(module._KNOWN_ARGUMENTS) - {name})
        run()
        with pytest.raises(NotImplementedError, match=f"cannot take the argument {name}"):
            run(**{name: value})
