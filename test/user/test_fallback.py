"""Where we have no kernels, PyTorch takes the calls, with one warning. Any device can pose as such a one."""

import contextlib
import ctypes
import types
import warnings

import pytest
import torch
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl
from torch.nn.attention.varlen import varlen_attn

import sdpa_memeff
from sdpa_memeff import _devices, _library, _ops, attention, flash_attn, masks, xformers
from support import BF16, FP32, assert_close, differentiate, sdpa, textbook

pytestmark = [pytest.mark.one_family, pytest.mark.filterwarnings("ignore:.*align", "ignore:.*use PyTorch's attention")]


@pytest.fixture
def lose_kernels(monkeypatch):
    def lose():
        monkeypatch.setattr(_devices, "_verdicts", {})
        monkeypatch.setattr(_devices, "_why_no_kernels", lambda device: "it is a T4.")

    torch.compiler.reset()
    yield lose
    torch.compiler.reset()


def finite(results):
    out, logsumexp = results
    return out, logsumexp.masked_fill(logsumexp.isneginf(), -7)


def counting(like, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=like.device)


def slopes(like, *shape):
    return torch.linspace(0.01, 0.3, 4 * shape[0], device=like.device).view(shape)


def flash_varlen(q, k, v, bias, mask):
    offsets = counting(q, 0, 7, 7, 18), counting(q, 1, 9, 12, 24), 11, 12
    tokens = (t[0].transpose(0, 1) for t in (q, k, v))
    options = {"window_size": (5, 2), "alibi_slopes": slopes(q, 3, 4), "return_attn_probs": True}
    return finite(flash_attn.flash_attn_varlen_func(*tokens, *offsets, **options)[:2])


BLOCKS = masks.block_diagonal([9, 2, 9], [15, 0, 9], causal=True, bottom_right=True)
CALLS = {
    "plain": lambda q, k, v, bias, mask: attention(q, k, v, scale=0.1),
    "causal": lambda q, k, v, bias, mask: attention(q, k, v, is_causal=True),
    "everything": lambda q, k, v, bias, mask: finite(
        attention(q, k, v, mask=mask, bias=bias, is_causal=True, return_logsumexp=True)
    ),
    "3-D": lambda q, k, v, bias, mask: attention(q[0], k[0], v[0], mask=mask[0], bias=bias),
    "5-D": lambda q, k, v, bias, mask: attention(q[:, None], k[None], v[None], mask=mask, bias=bias),
    "window": lambda q, k, v, bias, mask: attention(q, k, v, mask=masks.sliding_window(3, 1), bias=bias),
    "blocks": lambda q, k, v, bias, mask: finite(attention(q, k, v, mask=BLOCKS, return_logsumexp=True)),
    "scores": lambda q, k, v, bias, mask: attention(
        q, k, v, mask=mask, bias=bias, softcap=2.0, sinks=bias[:, 0, 0], return_logsumexp=True
    ),
    "slopes": lambda q, k, v, bias, mask: attention(q, k, v, alibi_slopes=slopes(q, 2, 4)),
    "composed": lambda q, k, v, bias, mask: attention(q, k, v, mask=BLOCKS & mask, bias=bias),
    "flash_attn": flash_varlen,
    "mask object": lambda q, k, v, bias, mask: sdpa(q, k, v, masks.causal(bottom_right=True), enable_gqa=True),
    "xformers": lambda q, k, v, bias, mask: xformers.memory_efficient_attention(
        *(t.transpose(1, 2) for t in (q, k, v)), xformers.LowerTriangularMask()
    ),
}
USE_THE_BIAS = "everything", "3-D", "5-D", "window", "scores", "composed"


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_those_of_our_kernels(make, lose_kernels, name, dtype):
    tensors = *make.qkv(2, 4, 20, 24, 16, dtype, key_heads=2, value_dim=8), make.randn(4, 20, 24, dtype=FP32)
    mask = make.coin(2, 1, 20, 24) & make.coin(20, 1)  # Some rows see no key.

    def run():
        torch.manual_seed(1)
        grads = "qkvm" if name in USE_THE_BIAS else "qkv"
        return differentiate(
            CALLS[name], tensors, grads, lambda outs: [torch.randn(t.shape).to(t) for t in outs], mask=mask
        )

    expected = run()
    lose_kernels()
    before = _ops.launches()
    results = run()
    assert _ops.launches() == before and results.keys() == expected.keys()
    for part, want in expected.items():
        assert results[part].dtype == want.dtype
        assert_close(results[part], want.double(), part, dtype=dtype)
    assert results["out"].stride() == expected["out"].stride()


def test_prepared_masks_and_pages_are_read_and_the_rest_is_refused(make, lose_kernels):
    q, k, v = make.qkv(2, 4, 3, 40, 16, FP32, key_heads=2)
    prepared, (*caches, paging) = masks.prepare(make.coin(2, 1, 3, 40)), make.pages(k, v, [2, 33], page_size=8)
    tokens, *caches = (t.transpose(1, 2) for t in (q, *caches))
    table, options = paging["block_table"], {"cache_seqlens": paging["key_counts"], "alibi_slopes": slopes(q, 1, 4)[0]}

    def run():
        paged = flash_attn.flash_attn_with_kvcache(tokens, *caches, block_table=table, causal=True, **options)
        return attention(q, k, v, mask=prepared), paged

    expected = run()
    lose_kernels()
    for got, want in zip(run(), expected, strict=True):
        assert_close(got, want.double())
    offsets = make.int32([0, 1, 3])
    with pytest.raises(NotImplementedError, match="cannot take the argument (key_counts|block_table)"):
        flash_attn.flash_attn_varlen_func(tokens[0], *caches, offsets, offsets, 2, 2, block_table=table)
    with pytest.raises(NotImplementedError, match="cannot take the argument deterministic"):
        flash_attn.flash_attn_func(tokens, tokens, tokens, deterministic=True)
    with sdpa_memeff.batch_invariant(), pytest.raises(NotImplementedError, match="batch_invariant"):
        attention(q, k, v)


def test_varlen_attn_is_left_to_pytorch(make, lose_kernels):
    lose_kernels()
    q, offsets, before = make.randn(20, 2, 16, dtype=BF16).contiguous(), make.int32([0, 7, 20]), _ops.launches()
    no_cpu_kernel = pytest.raises(NotImplementedError, match="_flash_attention_forward")
    activate_flash_attention_impl("sdpa_memeff")
    try:
        with pytest.warns(UserWarning, match="it is a T4"), no_cpu_kernel if q.is_cpu else contextlib.nullcontext():
            out = varlen_attn(q, q, q, offsets, offsets, 13, 13)
            assert_close(out[:7].transpose(0, 1), textbook(*[q[:7].transpose(0, 1).double()] * 3))
    finally:
        restore_flash_attention_impl()
    assert _ops.launches() == before


def test_it_warns_once_and_still_checks_and_drops_and_casts(make, lose_kernels):
    lose_kernels()
    q, k, v = make.qkv(1, 2, 16, 16, 8, FP32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not torch.equal(*(attention(q, k, v, dropout_p=0.5) for _ in range(2)))
        with torch.autocast(make.device, BF16):
            assert sdpa(q, k, v, masks.causal()).dtype == BF16
        with pytest.raises(RuntimeError, match="key to have query's head dim"):
            attention(q, k[..., :4], v)
    assert [str(warning.message).endswith("it is a T4.") for warning in caught] == [True]


def test_explain_says_so(make, lose_kernels):
    lose_kernels()
    explanation = sdpa_memeff.explain(*make.qkv(1, 2, 16, 16, 8), masks.causal())
    assert (explanation.backend, explanation.reason) == ("PyTorch", "this build has no kernels for the device")


def test_it_compiles_whole(make, lose_kernels):
    tensors = *make.qkv(2, 4, 20, 24, 16, FP32, key_heads=2), make.randn(4, 20, 24, dtype=FP32), make.coin(20, 24)
    expected = CALLS["everything"](*tensors)
    lose_kernels()
    before = _ops.launches()
    with pytest.warns(UserWarning, match="T4"):
        results = torch.compile(CALLS["everything"], backend="aot_eager", fullgraph=True)(*tensors)
    assert _ops.launches() == before
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want.double())


def test_a_transformers_model_runs(device, lose_kernels):
    hf = pytest.importorskip("transformers")
    import sdpa_memeff.transformers  # noqa: F401

    config = hf.T5Config(vocab_size=9, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    model = hf.AutoModel.from_config(config, attn_implementation="sdpa_memeff").to(device).eval()
    text = torch.tensor([[5, 6, 7], [8, 0, 0]], device=device)
    expected = model(text, text != 0, text).last_hidden_state
    lose_kernels()
    with pytest.warns(UserWarning, match="T4"):
        assert_close(model(text, text != 0, text).last_hidden_state, expected.double())


@pytest.fixture
def machine(monkeypatch):
    """Installs GPUs of the given compute capabilities, beside a build for sm80 and sm90."""

    def install(*capabilities):
        def read_count(count):
            count._obj.value = len(capabilities)

        def read_handle(index, handle):
            handle._obj.value = index + 1
            return 0

        def read_capability(handle, major, minor):
            major._obj.value, minor._obj.value = capabilities[handle.value - 1]
            return 0

        nvml = types.SimpleNamespace(
            nvmlInit_v2=lambda: 0,
            nvmlShutdown=lambda: 0,
            nvmlDeviceGetCount_v2=read_count,
            nvmlDeviceGetHandleByIndex_v2=read_handle,
            nvmlDeviceGetCudaComputeCapability=read_capability,
        )
        monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(_library, "build_info", lambda: _library.BuildInfo(torch.__version__, "13.0", (80, 90), None))
    monkeypatch.setattr(_devices, "_verdicts", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    _devices.warn_of_gpus_without_kernels.cache_clear()
    return install


def test_a_build_serves_later_minor_versions_only(machine):
    machine((7, 5), (8, 0), (8, 9), (9, 0), (12, 0))
    verdicts = [_devices.has_kernels(torch.device("cuda", index)) for index in range(5)]
    assert verdicts == [False, True, True, True, False]
    assert not _devices.has_kernels(torch.device("mps"))


@pytest.mark.parametrize(
    ("gpus", "visible", "complaint"),
    [
        ([(7, 5)] * 2, None, "need sm80 or later, and the GPU is sm75"),
        ([(7, 5)] * 2, "1", "sm75"),
        ([(9, 0), (12, 0)], None, "no kernels for sm120. With nvcc on PATH and TORCH_CUDA_ARCH_LIST=12.0"),
        ([(9, 0), (7, 5)], "0", None),
        ([(7, 5)], "", None),
        ([(9, 0), (8, 6)], None, None),
        ([], None, None),
    ],
)
def test_enable_says_once_where_it_can_take_nothing(machine, monkeypatch, gpus, visible, complaint):
    machine(*gpus)
    for name in ("device_count", "get_device_capability", "is_available", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, None)  # Each may initialise CUDA, which a fork does not survive.
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with sdpa_memeff.enabled():
                pass
    assert [complaint in str(warning.message) for warning in caught] == [True] * bool(complaint)


@pytest.mark.gpu
def test_the_driver_and_the_library_agree_with_us_about_this_gpu():
    assert torch.cuda.get_device_capability() in _devices._installed_gpus()
    assert _devices.has_kernels(torch.device("cuda", 0))
