"""Models from transformers give the same outputs, gradients and text as with PyTorch's math backend."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from support import FP32, band, check, our_kernels

hf = pytest.importorskip("transformers")
from tiny_models import assert_same  # noqa: E402

import sdpa_memeff.transformers  # noqa: E402

pytestmark = [pytest.mark.one_family, pytest.mark.filterwarnings("ignore:.*align")]
each_route = pytest.mark.parametrize("route", ["sdpa", "sdpa_memeff"])
SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"initializer_range": 0.1}  # With the default, attention is nearly uniform and hides mistakes.

MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=64, **SIZES, **WIDE)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(bos_token_id=1, eos_token_id=2, **SIZES, **WIDE)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=64, num_key_value_heads=2, **SIZES, **WIDE)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
    ),
    "swin": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(image_size=56, embed_dim=32, depths=[2, 2], num_heads=[2, 4], **WIDE)
    ),
}


def make_inputs(form, device, length=75):
    with torch.device(device):
        if form == "images":
            return {"pixel_values": torch.randn(2, 3, 56, 56), "labels": torch.tensor([0, 1])}
        text = torch.randint(3, 99, (3, length))
        padding = (torch.arange(length) < torch.tensor([length, length // 2, 3])[:, None]).long()
        positions = torch.cat([torch.arange(length // 3), torch.arange(length - length // 3)]).expand(3, -1)
    return {
        "plain": {"input_ids": text, "labels": text},
        "padded": {"input_ids": text, "labels": text, "attention_mask": padding},
        "packed": {"input_ids": text, "labels": text, "position_ids": positions, "use_cache": False},
        "prompts": {"input_ids": text, "attention_mask": padding.flip(-1)},
        "prompt": {"input_ids": text[:1]},
    }[form]


def select(route, model):
    for part in model.modules():  # T5's encoder and decoder have their own copies of the config.
        if isinstance(part, hf.PreTrainedModel):
            part.set_attn_implementation(route)


@contextlib.contextmanager
def through(route, model, backward=False):
    """Either the model's usual "sdpa" with the efficient backend forced, or our implementation with nothing enabled."""
    select(route, model)
    with contextlib.ExitStack() as stack:
        if route == "sdpa":
            stack.enter_context(sdpa_memeff.enabled())
            stack.enter_context(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION))
        with our_kernels(backward=backward), sdpa_memeff.record() as recording:
            yield recording
    assert recording.passed_on == 0, str(recording)


@contextlib.contextmanager
def through_math(model):
    select("sdpa", model)
    with sdpa_kernel(SDPBackend.MATH), sdpa_memeff.record() as recording:
        yield
    assert {call.backend for call in recording.calls} == {"math"}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):  # Its TF32 would magnify the last bit of Swin's gradients.
        yield


def logits_and_gradients(model, inputs):
    model.zero_grad()
    outputs = model(**inputs)
    outputs.loss.backward()
    return {"logits": outputs.logits} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def generate(model, inputs, **options):
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return {"tokens": result.sequences.double(), "logits": torch.stack(result.logits)}


@each_route
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, form) for name in ("bert", "gpt2", "llama", "t5") for form in ("plain", "padded")),
        ("gpt2", "packed"),
        ("llama", "packed"),
        ("swin", "images"),
    ],
)
def test_training_step(device, route, name, form):
    model, inputs = MODELS[name]().to(device).eval(), make_inputs(form, device)  # Dropout streams differ.
    with through_math(model):
        expected = logits_and_gradients(model, inputs)
    with through(route, model, backward=True) as recording:
        assert_same(logits_and_gradients(model, inputs), expected)
    if form in ("packed", "padded"):
        assert any("mask" in call.description for call in recording.calls)


@each_route
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize(("form", "cache"), [("prompts", None), ("prompt", None), ("prompt", "static")])
def test_generation(device, route, name, form, cache):
    model, inputs = MODELS[name]().to(device).eval(), make_inputs(form, device, length=21)
    with through_math(model):
        expected = generate(model, inputs, cache_implementation=cache, disable_compile=True)
    with through(route, model):
        assert_same(generate(model, inputs, cache_implementation=cache, disable_compile=True), expected)


def test_our_implementation_copies_no_heads_and_sums_no_bias(device):
    for name, expected in [
        ("llama", "q 3x4x75x16, kv 3x2x75x16, mask <causal, prepared 3x1x1x75>"),
        ("t5", "bool mask 3x1x1x75, fp32 bias 1x4x75x75, dropout 0.1"),
    ]:
        model = MODELS[name]().to(device)
        with through("sdpa_memeff", model) as recording:
            model(**make_inputs("padded", device))
        assert expected in str(recording)


def test_our_implementation_casts_a_bias_under_autocast_as_sdpa_does(device):
    model = MODELS["t5"]().to(device)
    with through("sdpa_memeff", model) as recording, torch.autocast(device, torch.bfloat16):
        model(**make_inputs("padded", device))
    assert "bf16 bias" in str(recording)
    assert "fp32 bias" not in str(recording)


def test_queries_that_the_model_drops_leave_the_others_their_keys(device):
    sizes = SIZES | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "global_head_dim": 16, "intermediate_size": 64, "vocab_size_per_layer_input": 99}
    config = hf.Gemma4TextConfig(layer_types=["sliding_attention", "full_attention"] * 2, **sizes)
    model, inputs = hf.Gemma4ForCausalLM(config).to(device).eval(), make_inputs("prompt", device, length=21)
    with through_math(model):
        expected = {"logits": model(**inputs, logits_to_keep=4).logits}
    with through("sdpa_memeff", model):
        assert_same({"logits": model(**inputs, logits_to_keep=4).logits}, expected)


@pytest.mark.parametrize("name", ["block_indices", "read_index", "block_table", "not_invented_yet"])
def test_what_we_cannot_apply_is_refused_rather_than_dropped(name):
    q = torch.zeros(1, 2, 4, 8)
    with pytest.raises(NotImplementedError, match="this model uses"):
        hf.AttentionInterface()["sdpa_memeff"](torch.nn.Identity(), q, q, q, None, **{name: torch.ones(())})


def test_an_unknown_argument_that_is_none_asks_for_nothing():
    q = torch.ones(1, 2, 4, 8)
    out, _ = hf.AttentionInterface()["sdpa_memeff"](torch.nn.Identity(), q, q, q, None, not_invented_yet=None)
    assert torch.equal(out, q.transpose(1, 2))


@pytest.mark.parametrize("heads", [(), (2,)], ids=["shared", "by-head"])
@pytest.mark.parametrize("form", ["none", "bool", "additive"])
def test_only_the_keys_chosen_by_index_are_seen(make, form, heads):
    """-1 and an index past the last key choose nothing."""
    indices = torch.randint(-1, 21, (3, *heads, 20, 6), dtype=torch.int32, device=make.device)
    chosen = (indices[..., None] == torch.arange(20, device=make.device)).any(-2).view(3, -1, 20, 20)
    visible = band(20, 20, make.device, after=0) if form == "none" else make.coin(3, 1, 20, 20)
    mask = {"none": None, "bool": visible, "additive": make.additive(visible, FP32)}[form]

    def run(q, k, v, _):
        out, _ = hf.AttentionInterface()["sdpa_memeff"](torch.nn.Identity(), q, k, v, mask, indices=indices)
        return out.transpose(1, 2)

    check(*make.qkv(3, 2, 20, 20, 16, FP32), visible & chosen, run=run)


def test_a_sparse_model_attends_to_its_top_k_keys(device):
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 4, "intermediate_size": 64}
    sizes |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    config = hf.DeepseekV32Config(index_topk=8, index_head_dim=16, index_n_heads=2, **sizes, **WIDE)
    model, inputs = hf.DeepseekV32ForCausalLM(config).to(device).eval(), make_inputs("padded", device, length=24)
    with through_math(model):
        expected = logits_and_gradients(model, inputs)
    with through("sdpa_memeff", model, backward=True):
        assert_same(logits_and_gradients(model, inputs), expected)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("kind", "name", "side"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2", "left"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "right"),
    ],
)
def test_pretrained_model_writes_the_same_text(device, kind, name, side):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
        model = getattr(hf, kind).from_pretrained(name, attn_implementation="sdpa_memeff").to(device)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: The house by the river is wonderful.", "summarize: It rained."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    with through_math(model):
        expected = generate(model, inputs)
    for route in ("sdpa", "sdpa_memeff"):
        with through(route, model):
            assert_same(generate(model, inputs), expected)
