"""attn_implementation="sdpa_memeff" works wherever transformers takes a name."""

import io
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import sdpa_memeff
from support import our_kernels

hf = pytest.importorskip("transformers")
from tiny_models import assert_same, pair  # noqa: E402
from transformers.generation.continuous_batching import initialization  # noqa: E402
from transformers.generation.continuous_batching.model_runner import ModelRunner  # noqa: E402

import sdpa_memeff.transformers  # noqa: E402
from sweep import checks  # noqa: E402

pytestmark = [pytest.mark.one_family, pytest.mark.filterwarnings("ignore:.*align")]
TEXT = ["forward", "gradients", "padding", "generation", "static cache"]


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gemma2", [*TEXT, "packing"]),  # A cap, and windows.
        ("gpt_oss", [*TEXT, "packing"]),  # Sinks.
        ("granite_swa", TEXT),
        ("mimo_v2_flash", TEXT),
        ("llama4_text", [*TEXT[:4], "packing"]),  # Chunks. In transformers 5.17, "eager" fails on its static cache.
        ("deepseek_v32", TEXT[:4]),  # Keys chosen by index.
        ("deepseek_v4", TEXT[:4]),  # It lengthens its mask, which must be additive.
        ("minimax_m3_vl_text", TEXT[:4]),  # Blocks chosen by index.
        ("qwen2_5_vl", [*TEXT, "images"]),
        ("qwen2_vl", [*TEXT, "packing", "packing by axes"]),  # Its mask gets position ids only if they have axes.
        ("opt", [*TEXT, "packing"]),  # It makes a mask of ones where it is given none.
        ("phi4_multimodal", ["forward", "images"]),  # A vision tower that says that it is causal.
        ("modernbert", TEXT[:3]),
        ("splinter", TEXT[:3]),  # An encoder that does not say that it is one.
        ("bamba", TEXT),  # Attention among recurrent layers.
        ("wav2vec2-bert", TEXT[:3]),
    ],
)
def test_a_sample_of_the_sweep_equals_eager(model_type, expected):
    verdict = checks.judge(model_type)
    assert (verdict.route, verdict.faults) == ("name", {})
    assert set(expected) <= set(verdict.passed), verdict.left_out


@pytest.mark.parametrize(
    ("model_type", "argument"), [("gemma2", "softcap"), ("gpt_oss", "s_aux"), ("qwen2_5_vl", "cu_seq_lens_q")]
)
def test_the_sweep_notices_a_dropped_argument(monkeypatch, model_type, argument):
    forward = hf.AttentionInterface()["sdpa_memeff"]
    dropping = lambda *args, **kwargs: forward(*args, **kwargs | {argument: None})  # noqa: E731
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sdpa_memeff", dropping)
    assert any("differs" in fault for fault in checks.judge(model_type).faults.values())


@pytest.mark.filterwarnings("ignore:.*attention code of its own")
@pytest.mark.parametrize(("model_type", "route"), [("sam2_video", "untested"), ("lxmert", "never")])
def test_a_model_that_the_sweep_cannot_run_is_at_least_loaded(model_type, route):
    verdict = checks.judge(model_type)
    assert (verdict.route, verdict.passed, verdict.faults) == (route, ["load"], {})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_decoder_that_hides_its_position_ids_keeps_each_sample_s_documents_apart(device, compiled):
    ours, eager = pair("opt", device)
    text, lengths = torch.randint(3, 100, (2, 12), device=device), [(5, 7), (8, 3, 1)]
    positions = torch.stack([torch.cat([torch.arange(n, device=device) for n in row]) for row in lengths])
    model = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    with torch.no_grad():
        alone = [eager(part[None]).logits[0] for sample, row in zip(text, lengths) for part in sample.split(row)]
        packed = model(text, position_ids=positions, use_cache=False).logits
    assert_same({"logits": packed.flatten(0, 1)}, {"logits": torch.cat(alone)})


def test_a_vision_tower_makes_one_call_for_all_its_windows(device):
    ours, eager = (model.model.visual for model in pair("qwen2_5_vl", device))
    grid = torch.tensor([[1, 20, 12], [1, 4, 6]], device=device)
    patches = torch.randn(264, 3 * 2 * 14 * 14, device=device)
    with sdpa_memeff.record() as recording, torch.backends.cudnn.flags(enabled=False):
        assert_same(*({"out": tower(patches, grid).pooler_output} for tower in (ours, eager)))
    assert recording.taken == len(ours.blocks)


def test_a_model_with_attention_code_of_its_own_gets_its_default():
    config = hf.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1, n_head=2)
    with pytest.warns(UserWarning, match='BloomModel has attention code of its own, so it uses "eager"'):
        assert (
            hf.AutoModel.from_config(config, attn_implementation="sdpa_memeff").config._attn_implementation == "eager"
        )


@pytest.mark.filterwarnings("ignore:.*attention code of its own")
@pytest.mark.parametrize("model_type", ["falcon", "sam_vision_model"])
def test_a_model_with_a_class_for_each_name_loads(model_type):
    verdict = checks.judge(model_type)
    assert verdict.route in ("name", "enable") and "forward" in verdict.passed, verdict


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padded", [False, True])
def test_generate_batch_writes_what_generate_does(device, monkeypatch, model_type, padded):
    """With prompts that are cut into chunks and cross pages, and requests that come and go."""
    if device == "cpu":
        pytest.importorskip("psutil")  # By which transformers 5.17 sizes its cache there.
    ours, eager = pair(model_type, device, experts_implementation="batched_mm")
    prompts = [torch.randint(5, 999, (length,)).tolist() for length in (70, 3, 31, 16, 45)]
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    sizes = {"num_blocks": 64, "max_batch_tokens": 48, "max_requests_per_batch": 4}
    sizes["page_size" if hasattr(hf.ContinuousBatchingConfig, "page_size") else "block_size"] = 16
    if padded and device == "cpu":  # As for CUDA graphs.
        monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    config = hf.ContinuousBatchingConfig(**sizes, use_cuda_graph=padded and device == "cuda")
    with our_kernels(), sdpa_memeff.record() as recording:
        results = ours.generate_batch(prompts, hf.GenerationConfig(**options), config)
    expected = [eager.generate(torch.tensor([p], device=device), **options)[0, len(p) :].tolist() for p in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
    assert ours.config._attn_implementation == "sdpa_memeff"
    if model_type == "llama" and not padded:  # Without windows, decoding reads the pages in place.
        assert any("x4x16x16" in call.description and "mask" not in call.description for call in recording.calls)


@pytest.mark.gpu
def test_a_busy_stream_does_not_clear_the_first_batch_after_it_has_arrived():
    ours, _ = pair("llama", "cuda")
    batching = hf.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=48)
    manager = ours.init_continuous_batching(hf.GenerationConfig(eos_token_id=-1), batching)
    manager.warmup()
    torch.cuda._sleep(1 << 30)
    manager.batch_processor.reset()
    assert torch.cuda.current_stream().query()


def test_continuous_batching_takes_cuda_graphs_only_for_a_model_on_a_gpu(device, monkeypatch):
    ours, _ = pair("llama", device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # What transformers 5.17 asks, and then 5.27.
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "cuda", raising=False)
    manager = ours.init_continuous_batching(hf.GenerationConfig(eos_token_id=-1), hf.ContinuousBatchingConfig())
    assert manager.continuous_batching_config.cuda_graph_booleans == (device == "cuda",) * 2


def test_in_continuous_batching_a_window_ends_at_each_sequence_s_own_last_key(device):
    """A chunk of a prompt, a token that is decoded and a new prompt: each has its own number of keys in the cache."""
    lengths, window = [(6, 10), (1, 5), (9, 9)], 5
    q, (k, v) = torch.randn(1, 2, 16, 16, device=device), torch.randn(2, 1, 2, 24, 16, device=device)
    visible = torch.block_diag(*(torch.ones(m, n).tril(n - m).triu(n - m - window + 1) for m, n in lengths))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), visible.bool().to(device))
    offsets = torch.tensor([[0, 6, 7, 16], [0, 10, 15, 24]], dtype=torch.int32, device=device)
    step = {"cu_seq_lens_q": offsets[0], "cu_seq_lens_k": offsets[1], "max_length_q": 9, "max_length_k": 10}
    layer = types.SimpleNamespace(config=hf.MistralConfig(sliding_window=window), layer_idx=0)
    out, _ = hf.AttentionInterface()["sdpa_memeff"](layer, q, k, v, None, write_index=[], **step)
    assert_same({"out": out.transpose(1, 2)}, {"out": expected})


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_static_cache_decodes_in_one_compiled_graph(device, model_type):
    ours, eager = pair(model_type, device)
    text = torch.randint(5, 99, (2, 12), device=device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["attention_mask"] = (torch.arange(12) >= torch.tensor([[0], [5]])).long().to(device)
    graphs = []
    compiling = hf.CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    got = ours.generate(text, **options, cache_implementation="static", compile_config=compiling)
    assert_same({"logits": torch.stack(got.logits)}, {"logits": torch.stack(eager.generate(text, **options).logits)})
    assert 1 <= len(graphs) <= (1 if model_type == "llama" else 2)  # A window's layer counts in Python.
    assert "sdpa_memeff.attend" in graphs[0].code


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model_type", "dynamo"), [("gemma2", True), ("granite_swa", True), ("bert", False)])
def test_a_model_exports_to_onnx(model_type, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    ours, eager = pair(model_type, "cpu")

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = ours

        def forward(self, text, mask):
            return self.model(text, attention_mask=mask, use_cache=False).logits

    text = torch.randint(5, 99, (2, 20))
    arguments, file = (Logits().eval(), (text, torch.ones_like(text))), io.BytesIO()
    if dynamo:
        file.write(torch.onnx.export(*arguments, input_names=["text", "mask"]).model_proto.SerializeToString())
    else:
        torch.onnx.export(*arguments, file, input_names=["text", "mask"], dynamo=False)
    real = torch.arange(20) < torch.tensor([[20], [11]])
    (got,) = runtime.InferenceSession(file.getvalue()).run(None, {"text": text.numpy(), "mask": real.long().numpy()})
    assert_same({"logits": torch.from_numpy(got)[real]}, {"logits": eager(text, attention_mask=real).logits[real]})


@pytest.mark.parametrize("first", ["import torch", "from transformers import PreTrainedModel"])
def test_the_environment_variable_makes_the_name_known(tmp_path, first):
    metadata = tmp_path / "sdpa_memeff-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: sdpa_memeff\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nsdpa_memeff = _sdpa_memeff_autoload:autoload\n")
    hf.GptOssConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace("{", '{"attn_implementation": "sdpa_memeff",', 1))
    program = f"""{first}
import sys
print("transformers" in sys.modules)
from transformers import AutoConfig, AutoModel
print(AutoModel.from_config(AutoConfig.from_pretrained({str(tmp_path)!r})).config._attn_implementation)"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    variables = os.environ | {"PYTHONPATH": path, "SDPA_MEMEFF": "1"}
    result = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert result.stdout.split() == [str("transformers" in first), "sdpa_memeff"], result.stderr
