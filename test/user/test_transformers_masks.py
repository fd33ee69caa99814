"""With attn_implementation="sdpa_memeff", a mask means what it does for "eager", and stays in linear memory."""

import pytest
import torch

from sdpa_memeff._diagnostics.measure import peak_mib

hf = pytest.importorskip("transformers")
from tiny_models import assert_same, pair  # noqa: E402
from transformers import masking_utils  # noqa: E402

import sdpa_memeff.transformers  # noqa: E402, F401
from sdpa_memeff._transformers.lazy_mask import LazyMask  # noqa: E402

pytestmark = pytest.mark.one_family
KINDS = [
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
]
IMAGES = [-1, -1, 0, 0, 0, 0, 0, 0, 0, -1, 1, 1, 2, 2, 2, -1, -1, -1, -1, -1]


def both_masks(kind, device, padding=None, cache=None, length=20, **more):
    """Ours, and that of "eager"."""
    for name in ("sdpa_memeff", "eager"):
        config = hf.LlamaConfig(num_hidden_layers=1, sliding_window=5, attention_chunk_size=6, attn_implementation=name)
        embeds = torch.zeros(2, length, 1, device=device)
        arguments = [None, cache] if "bidirectional" in kind else [cache]
        yield getattr(masking_utils, kind)(config, embeds, padding, *arguments, **more)


def holes(length, device):
    padding = torch.ones(2, length, dtype=torch.long, device=device)
    padding[0, :3] = padding[1, 9:11] = padding[1, -2:] = 0
    return padding


def is_linear(mask):
    return "prepared 2x1x20" not in repr(mask.visible)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize("length", [20, 1])
@pytest.mark.parametrize("padded", [False, True])
def test_each_kind_of_mask_is_that_of_eager(device, kind, cache, length, padded):
    past = 0 if cache is None else 13
    if cache is not None:
        window = None if kind in (KINDS[0], KINDS[3]) else 6
        config = hf.LlamaConfig(num_hidden_layers=1, sliding_window=window)
        cache = hf.DynamicCache(config=config) if cache == "dynamic" else hf.StaticCache(config, max_cache_len=40)
        cache.update(*torch.zeros(2, 2, 1, past, 4, device=device), 0)
    ours, eager = both_masks(kind, device, holes(past + length, device) if padded else None, cache, length)
    if eager is None:
        assert ours is None or (ours.tensor() == 0).all()
    else:
        assert is_linear(ours)
        assert torch.equal(ours.tensor(), eager)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("with_cache", [False, True])
def test_position_ids_divide_a_mask_as_they_do_without_a_cache(device, kind, with_cache):
    positions = torch.tensor([[*range(4, 13), 0, *range(10)], [*range(20)]], device=device)
    ours, _ = both_masks(kind, device, cache=hf.DynamicCache() if with_cache else None, position_ids=positions)
    _, eager = both_masks(kind, device, position_ids=positions)
    assert is_linear(ours)
    assert torch.equal(ours.tensor(), eager)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(("ids", "linear"), [(IMAGES, True), ([*IMAGES[:-2], 0, 0], False)])
def test_the_tokens_of_an_image_see_each_other(device, kind, ids, linear):
    ours, eager = both_masks(kind, device, block_sequence_ids=torch.tensor([ids, [-1] * 20], device=device))
    assert is_linear(ours) == linear
    assert torch.equal(ours.tensor(), eager)


@pytest.mark.parametrize("way", ["or_mask_function", "and_mask_function"])
def test_any_other_mask_is_prepared_once(device, way):
    ids = torch.tensor([[0, 1] * 10, [0] * 20], device=device)
    for function in (lambda b, h, q, k: (q + k) % 3 == 0, masking_utils.packed_sequence_mask_function(ids)):
        ours, eager = both_masks(KINDS[0], device, holes(20, device), **{way: function})
        assert not is_linear(ours)
        assert torch.equal(ours.tensor(), eager)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, 0, 3:],
        lambda mask: torch.ones_like(mask) + mask,
        lambda mask: 2 - mask / 2,
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: (mask == 0).expand(mask.size(0), 3, *mask.shape[2:]),
        lambda mask: mask.to(torch.float64).clamp(min=-1),
        lambda mask: mask[:, :, -4:, :] + 0,
    ],
)
@pytest.mark.parametrize("kind", KINDS[1:3])
def test_a_model_that_computes_with_its_mask_gets_the_tensor(device, kind, use):
    ours, eager = both_masks(kind, device, holes(20, device))
    assert torch.equal(use(ours), use(eager))


def test_a_mask_that_is_moved_or_cut_to_its_last_queries_keeps_its_structure(device):
    ours, eager = both_masks(KINDS[2], "cpu", holes(20, "cpu"))
    moved = ours.to(device, non_blocking=True).contiguous()[:, :, -4:, :]
    assert isinstance(moved, LazyMask)
    assert torch.equal(moved.tensor().cpu(), eager[:, :, -4:])


@torch.inference_mode()
def test_what_a_model_writes_to_its_mask_counts(make):
    ours, eager = both_masks(KINDS[0], make.device)
    q, k, v = torch.randn(3, 2, 2, 20, 16, device=make.device)
    for mask in (ours, eager):
        mask[0][:, :, 10:] = 0
    forward = hf.AttentionInterface()["sdpa_memeff"]
    assert torch.equal(*(forward(torch.nn.Identity(), q, k, v, mask)[0] for mask in (ours, eager)))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])  # gpt-oss does not show its position ids to its mask.
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_packed_documents_do_not_see_each_other(device, name, marks):
    ours, eager = pair(name, device)
    text, lengths = torch.randint(5, 99, (2, 30), device=device), [(12, 1, 17), (30,)]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths]).to(device)
    offsets = torch.tensor([0, 12, 13, 30, 60], dtype=torch.int32, device=device)
    inputs = {"position_ids": positions} if marks == "position_ids" else {"cu_seq_lens_q": offsets}
    alone = [torch.cat([eager(part[None]).logits[0] for part in row.split(n)]) for row, n in zip(text, lengths)]
    assert_same({"logits": ours(text, **inputs).logits}, {"logits": torch.stack(alone)})


def test_offsets_that_were_meant_for_another_part_of_the_model_are_refused():
    q, offsets = torch.zeros(1, 2, 16, 8), torch.tensor([0, 4, 9], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seq_lens_q ends at 9, but this layer has 16 tokens"):
        hf.AttentionInterface()["sdpa_memeff"](torch.nn.Identity(), q, q, q, None, cu_seq_lens_q=offsets)


def test_a_step_on_128k_packed_tokens_allocates_nothing_of_that_size_squared(device):
    """One bit for each pair would be 2 GiB."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.Qwen3Config(vocab_size=9, num_hidden_layers=1, head_dim=16, **sizes)
    model = hf.AutoModel.from_config(config, attn_implementation="sdpa_memeff").to(device)
    positions = torch.arange(2**17, device=device)[None] % 64

    def step():
        model(positions % 9, position_ids=positions).last_hidden_state.sum().backward()

    assert peak_mib(step, torch.device(device)) < 512


@pytest.mark.parametrize(("name", "form"), [("gemma2", "packed"), ("gemma2", "padded"), ("gpt_oss", "packed")])
def test_masks_are_built_inside_one_compiled_graph_and_stay_linear(device, name, form):
    ours, _ = pair(name, device, experts_implementation="batched_mm")
    text, shapes = torch.randint(5, 99, (1, 37), device=device), []

    def backend(graph, _):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        shapes.extend(value.shape[-2:] for value in values if isinstance(value, torch.Tensor))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    positions = torch.arange(37, device=device)[None] % 15
    inputs = {"position_ids": positions} if form == "packed" else {"attention_mask": text > 20}
    assert_same({"logits": compiled(text, **inputs).logits}, {"logits": ours(text, **inputs).logits})
    assert shapes and (37, 37) not in shapes
