"""What one architecture computes with our name, beside what it computes with "eager"."""

import contextlib
import copy
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import sdpa_memeff
import sdpa_memeff.transformers
from sdpa_memeff._diagnostics.explain import DIRECT
from sweep import tiny

NAME = "sdpa_memeff"
TOLERANCE = 2e-4  # Of a result's largest element, in fp32.
LENGTH = 28
DOCUMENTS = (16, 11, 1)  # In whole chunks, which transformers 5.17 counts from the start of a sample.
Inputs = dict[str, Any]
Results = dict[str, Tensor]
Check = Callable[[Any], Results]


@dataclasses.dataclass
class Verdict:
    model_type: str
    route: str = "untested"  # Or "name", "enable" where the model calls SDPA itself, or "never".
    passed: list[str] = dataclasses.field(default_factory=list)
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # What fails with "eager" too.
    seconds: float = 0


def judge(model_type: str) -> Verdict:
    verdict = Verdict(model_type)
    torch.manual_seed(0)
    for narrow in (True, False):
        try:
            kind, config = tiny.build(model_type, narrow)
            eager = kind._from_config(copy.deepcopy(config), attn_implementation="eager").float().eval()
            tiny.randomize(eager)
            with _seeded():
                _forward(eager)
            break
        except Exception as error:
            verdict.left_out["narrow model" if narrow else "wide model"] = _describe(error)
    else:
        return verdict
    try:
        ours = kind._from_config(copy.deepcopy(config), attn_implementation=NAME).float().eval()
        ours.load_state_dict(eager.state_dict())
    except Exception as error:
        verdict.faults["load"] = _describe(error)
        return verdict

    with sdpa_memeff.record() as recording:
        for name, (reference, check) in _checks(eager).items():
            _compare(verdict, name, lambda: reference(eager), lambda: check(ours))  # noqa: B023
    if verdict.passed or verdict.faults:
        reasons = {call.reason for call in recording.calls}
        verdict.route = "name" if DIRECT in reasons else "enable" if reasons else "never"
    return verdict


def _compare(verdict: Verdict, name: str, reference: Callable[[], Results], check: Callable[[], Results]) -> None:
    try:
        with _seeded():
            want = reference()
        if not want or not all(tensor.isfinite().all() for tensor in want.values()):
            raise ValueError("it has no finite result")
    except Exception as error:
        verdict.left_out[name] = _describe(error)
        return
    try:
        with _seeded():
            got = check()
        errors = {
            key: float((got[key] - value).abs().max() / (value.abs().max() + 1e-6)) for key, value in want.items()
        }
        wrong = {key: f"{error:.1e}" for key, error in errors.items() if not error <= TOLERANCE}
    except Exception as error:
        verdict.faults[name] = _describe(error)
        return
    if wrong:
        verdict.faults[name] = f"differs: {wrong}"
    else:
        verdict.passed.append(name)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        yield


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]} ({place.name})"


def _checks(model: Any) -> dict[str, tuple[Check, Check]]:
    """For each check, what "eager" runs and what we run."""
    accepted = inspect.signature(model.forward).parameters
    checks: dict[str, Check] = {"forward": _forward, "gradients": _gradients}
    references: dict[str, Check] = {}
    if "input_ids" in accepted and "attention_mask" in accepted:
        checks["padding"] = _padded
    if "input_ids" in accepted and model.can_generate():
        checks["generation"] = lambda model: _generate(model, None)
        checks["static cache"] = lambda model: _generate(model, "static")
        if "position_ids" in accepted and not model.config.is_encoder_decoder and _packs(model):
            checks["packing"], references["packing"] = _packed, _one_by_one
    if any(_towers(model)):
        checks["images"] = lambda model: _forward(next(_towers(model)))
    return {name: (references.get(name, check), check) for name, check in checks.items()}


def _tokens(batch: int, length: int = LENGTH) -> Tensor:
    return torch.randint(5, 30, (batch, length))


def _inputs(model: Any, batch: int = 2) -> Inputs:
    accepted, config = inspect.signature(model.forward).parameters, model.config
    if "grid_thw" in accepted:
        grid = torch.tensor([[1, 12, 10], [1, 4, 6]])
        channels = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        return {next(iter(accepted)): torch.randn(int(grid.prod(1).sum()), channels), "grid_thw": grid}
    inputs: Inputs = {"input_ids": _tokens(batch)} if "input_ids" in accepted else {}
    if pixels := accepted.get("pixel_values"):
        if not inputs or pixels.default is pixels.empty or hasattr(model, "get_text_features"):
            inputs["pixel_values"] = _pixels(getattr(config, "vision_config", config), batch)
    elif not inputs and "input_values" in accepted:
        inputs["input_values"] = torch.randn(batch, 4000)
    elif not inputs and "input_features" in accepted:
        config = getattr(config, "encoder_config", config)
        bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
        is_whisper = hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins")
        inputs["input_features"] = torch.randn(
            batch, *((bins, 2 * config.max_source_positions) if is_whisper else (96, bins))
        )
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = _tokens(batch, 11)
    return inputs


def _pixels(config: Any, batch: int) -> Tensor:
    size = getattr(config, "image_size", None) or 64
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    shape = (size, size) if isinstance(size, int) else size
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *shape)


def _first(outputs: Any) -> Tensor:
    values = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else [outputs]
    tensors = (getattr(value, "last_hidden_state", value) for value in values)
    return next(
        tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim()
    )


def _forward(model: Any) -> Results:
    return {"out": _first(model(**_inputs(model)))}


def _gradients(model: Any) -> Results:
    """All in one vector, since some are zero but for rounding. Sinks are so few that they stand alone."""
    with torch.enable_grad():
        out = _forward(model)["out"]
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        gradients = torch.autograd.grad(out, [p for _, p in named], torch.randn(out.shape), materialize_grads=True)
    sinks = {name: gradient for (name, _), gradient in zip(named, gradients) if name.endswith("sinks")}
    return sinks | {"all": torch.cat([gradient.flatten() for gradient in gradients])}


def _padded(model: Any) -> Results:
    """On the right. What a model makes of the padding itself is left open."""
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [17], [3]])
    out = _first(model(**_inputs(model, 3), attention_mask=real.long()))
    return {"out": out[real] if out.shape[:2] == real.shape else out}


def _generate(model: Any, cache: str | None) -> Results:
    """After prompts that are padded on the left, and then after one that is not."""
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 3
    real = (torch.arange(LENGTH) >= torch.tensor([[0], [13]])).long()
    runs = {"padded": real, "alone": real[:1, :7]}
    outputs = {
        name: model.generate(input_ids=_tokens(*mask.shape), attention_mask=mask, cache_implementation=cache, **options)
        for name, mask in runs.items()
    }
    return {name: torch.stack(output.logits) for name, output in outputs.items()}


def _packs(model: Any) -> bool:
    """Whether attention alone carries anything between tokens, so that a mask can keep documents apart."""
    mixers = ("Conv", "Mamba", "Mixer", "Recurrent", "Lightning", "Indexer", "Compressor", "Gram")
    mixes = any(
        word.lower() in type(module).__name__.lower() for module in model.get_decoder().modules() for word in mixers
    )
    return model._supports_attention_backend and not mixes


def _packed(model: Any) -> Results:
    """By position ids with the model's default cache and without one, and by offsets too."""
    inputs = {"input_ids": _tokens(1), "position_ids": torch.cat([torch.arange(n) for n in DOCUMENTS])[None]}
    if hasattr(model.base_model, "get_rope_index"):  # Qwen2-VL's form: those of the text, then three for the rotation.
        inputs["position_ids"] = inputs["position_ids"].expand(4, 1, -1)
    offsets = torch.tensor([0, *DOCUMENTS], dtype=torch.int32).cumsum(0, dtype=torch.int32)
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": LENGTH, "max_length_k": LENGTH}
    ways: dict[str, Inputs] = {"cache": {}, "no cache": {"use_cache": False}, "offsets": lengths}
    return {name: _first(model(**inputs, **more)) for name, more in ways.items()}


def _one_by_one(model: Any) -> Results:
    outs = [
        _first(model(input_ids=tokens, position_ids=torch.arange(tokens.size(1))[None]))
        for tokens in _tokens(1).split(DOCUMENTS, 1)
    ]
    return dict.fromkeys(("cache", "no cache", "offsets"), torch.cat(outs, 1))


def _towers(model: Any) -> Iterator[Any]:
    """The outermost parts that take images and no text."""
    for child in model.children():
        accepted = set(inspect.signature(child.forward).parameters)
        takes_images = accepted & {"grid_thw", "pixel_values"} and "input_ids" not in accepted
        yield from [child] if isinstance(child, hf.PreTrainedModel) and takes_images else _towers(child)
