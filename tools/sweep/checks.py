"""What one architecture computes with our name, beside what it computes with "eager"."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import sys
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
from sweep.inputs import LENGTH, Inputs, inputs_for, tokens

NAME = "sdpa_memeff"
TOLERANCE = 2e-4  # Of a result's largest element, in fp32.
DOCUMENTS = (16, 11, 1)  # In whole chunks, which transformers 5.17 counts from the start of a sample.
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
        return _judge_unfed(verdict)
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


def _judge_unfed(verdict: Verdict) -> Verdict:
    """A model that cannot be run must still load, and its source may show that the name is nothing to it."""
    with contextlib.suppress(Exception):
        source = inspect.getsource(sys.modules[tiny.kind_of(verdict.model_type).__module__])
        if not re.search(r"ALL_ATTENTION_FUNCTIONS|from_config\(|load_backbone|\btimm\b", source):
            verdict.route = "enable" if "scaled_dot_product_attention" in source else "never"

    def load(name: str) -> Results:
        kind = tiny.kind_of(verdict.model_type)
        with torch.device("meta"):
            model = kind._from_config(tiny.default_config(verdict.model_type), attn_implementation=name)
        return {"parameters": torch.tensor(model.num_parameters())}

    _compare(verdict, "load", lambda: load("eager"), lambda: load(NAME))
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
    elif "attention_mask" in accepted and {"input_values", "input_features"} & accepted.keys():
        checks["padding"] = _padded_audio
    if "input_ids" in accepted and model.can_generate():
        checks["generation"] = lambda model: _generate(model, None)
        checks["static cache"] = lambda model: _generate(model, "static")
        if "position_ids" in accepted and "decoder_input_ids" not in accepted and _packs(model):
            checks["packing"], references["packing"] = _packed, _one_by_one
            if hasattr(model.base_model, "get_rope_index"):  # Qwen2-VL's form: the text's, then three for the rotation.
                checks["packing by axes"] = functools.partial(_packed, axes=(4,))
                references["packing by axes"] = functools.partial(_one_by_one, axes=(4,))
    if any(_towers(model)):
        checks["images"] = lambda model: _forward(next(_towers(model)))
    return {name: (references.get(name, check), check) for name, check in checks.items()}


def _first(outputs: Any) -> Tensor:
    values = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else [outputs]
    tensors = (getattr(value, "last_hidden_state", value) for value in values)
    return next(
        tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dim()
    )


def _forward(model: Any) -> Results:
    return {"out": _first(model(**inputs_for(model)))}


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
    inputs = inputs_for(model, 3) | {"attention_mask": real.long()}
    if hasattr(model.config, "canvas_length"):  # DiffusionGemma's decoder has one mask for the prompt and itself.
        inputs["decoder_attention_mask"] = torch.cat([real, inputs["decoder_input_ids"] >= 0], 1)
    out = _first(model(**inputs))
    return {"out": out[real] if out.shape[:2] == real.shape else out}


def _padded_audio(model: Any) -> Results:
    """The output has fewer frames than the input, so only its first half is known to be real."""
    inputs = inputs_for(model)
    frames = max(next(iter(inputs.values())).shape)
    real = torch.arange(frames) < torch.tensor([[frames], [frames * 3 // 4]])
    out = _first(model(**inputs, attention_mask=real.long()))
    return {"out": out[:, : out.size(1) // 2]}


def _generate(model: Any, cache: str | None) -> Results:
    """After prompts that are padded on the left, and then after one that is not."""
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 3
    real = (torch.arange(LENGTH) >= torch.tensor([[0], [13]])).long()
    runs = {"padded": real, "alone": real[:1, :7]}
    outputs = {
        name: model.generate(input_ids=tokens(*mask.shape), attention_mask=mask, cache_implementation=cache, **options)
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


def _packed(model: Any, axes: tuple[int, ...] = ()) -> Results:
    """By position ids with the model's default cache and without one, and by offsets too."""
    positions = torch.cat([torch.arange(n) for n in DOCUMENTS]).expand(*axes, 1, -1)
    inputs = {"input_ids": tokens(1), "position_ids": positions}
    offsets = torch.tensor([0, *DOCUMENTS], dtype=torch.int32).cumsum(0, dtype=torch.int32)
    lengths = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": LENGTH, "max_length_k": LENGTH}
    ways: dict[str, Inputs] = {"cache": {}, "no cache": {"use_cache": False}, "offsets": lengths}
    return {name: _first(model(**inputs, **more)) for name, more in ways.items()}


def _one_by_one(model: Any, axes: tuple[int, ...] = ()) -> Results:
    outs = [
        _first(model(input_ids=document, position_ids=torch.arange(document.size(1)).expand(*axes, 1, -1)))
        for document in tokens(1).split(DOCUMENTS, 1)
    ]
    return dict.fromkeys(("cache", "no cache", "offsets"), torch.cat(outs, 1))


def _towers(model: Any) -> Iterator[Any]:
    """The outermost parts that take images and no text."""
    for child in model.children():
        accepted = set(inspect.signature(child.forward).parameters)
        takes_images = accepted & {"grid_thw", "pixel_values"} and "input_ids" not in accepted
        yield from [child] if isinstance(child, hf.PreTrainedModel) and takes_images else _towers(child)
