"""Times whole training steps and generation of transformers models, with and without sdpa_memeff.

The models have their published widths and random weights, so nothing is downloaded. Each runs on stock PyTorch, after
sdpa_memeff.enable() alone unless it needs "eager", and with attn_implementation="sdpa_memeff". They take turns, because
the host's speed drifts.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import sdpa_memeff
import sdpa_memeff.transformers
from benchmarks.report import table
from sdpa_memeff._diagnostics.measure import Step, default_device, device_name, mean_ms, peak_mib
from sweep.tiny import shrink

MODES = {"stock": "Stock", "enabled": "enable()", "registered": "attn_implementation"}
Inputs = dict[str, Any]


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(3, 1000, (batch, length))


def right_padding(batch: int, length: int) -> Tensor:
    """Samples from full length down to a quarter of it."""
    return (torch.arange(length) < torch.linspace(length, length / 4, batch).round()[:, None]).long()


def padded_text(batch: int, length: int) -> Inputs:
    return {"input_ids": tokens(batch, length), "attention_mask": right_padding(batch, length)}


def classification(batch: int, length: int) -> Inputs:
    return padded_text(batch, length) | {"labels": torch.randint(2, (batch,))}


def language_modelling(batch: int, length: int) -> Inputs:
    return padded_text(batch, length) | {"labels": tokens(batch, length), "use_cache": False}


def translation(batch: int, length: int) -> Inputs:
    return padded_text(batch, length) | {"labels": tokens(batch, length // 4), "use_cache": False}


def packed_documents(batch: int, length: int) -> Inputs:
    positions = torch.cat([torch.arange(length * share // 16) for share in (4, 1, 2, 5, 1, 3)])
    return text(batch, len(positions)) | {"position_ids": positions.expand(batch, -1)}


def text(batch: int, length: int) -> Inputs:
    return {"input_ids": tokens(batch, length), "labels": tokens(batch, length), "use_cache": False}


def many_documents(batch: int, length: int) -> Inputs:
    """Twenty of them, the longest a quarter of the whole."""
    shares = (4, 1, 16, 2, 1, 8, 3, 1, 2, 6, 1, 1, 4, 2, 1, 5, 1, 2, 2, 1)
    positions = torch.cat([torch.arange(length * share // sum(shares)) for share in shares])
    return text(batch, len(positions)) | {"position_ids": positions.expand(batch, -1)}


def patches(_: int, side: int) -> Inputs:
    """Four images, the largest with so many pixels a side. At 1036 they make 213 windows."""
    pixels = torch.tensor([[1036, 1036], [896, 672], [784, 784], [448, 448]]) * side // 1036
    grid = torch.nn.functional.pad(pixels // 28 * 2, (1, 0), value=1)  # Patches of 14 pixels, merged two by two.
    return {"hidden_states": torch.randn(int(grid.prod(1).sum()), 3 * 2 * 14 * 14), "grid_thw": grid}


def requests(batch: int, length: int) -> Inputs:
    """Prompts from full length down to half of it."""
    return {"inputs": [tokens(1, int(n))[0].tolist() for n in torch.linspace(length, length / 2, batch)]}


def prompts(batch: int, length: int) -> Inputs:
    padded = {"input_ids": tokens(batch, length), "attention_mask": right_padding(batch, length).flip(-1)}
    return padded | {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}


def images(batch: int, _: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(2, (batch,))}


def training_step(model: Any, inputs: Inputs) -> Step:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)

    def step() -> None:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gradient_step(model: Any, inputs: Inputs) -> Step:
    model.train()

    def step() -> None:
        model(**inputs).loss.backward()
        model.zero_grad()

    return step


def inference_step(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(lambda: model(**inputs))


def generation_step(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return lambda: model.generate(**inputs)


def batch_generation_step(model: Any, inputs: Inputs) -> Step:
    """All of generate_batch, with its setup. Returns each request's tokens."""
    model.eval()._supports_flash_attn = False  # Or stock would change to flash attention where that is installed.
    lengths = [len(prompt) for prompt in inputs["inputs"]]
    new_tokens = min(32, max(lengths) // 16)
    generation = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    pages = sum(length // 256 + 2 for length in lengths) * 5 // 4  # By default the cache fills the GPU.
    batching = hf.ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=max(lengths))

    def step() -> list[list[int]]:
        results = model.generate_batch(**inputs, generation_config=generation, continuous_batching_config=batching)
        generated = [result.generated_tokens for result in results.values()]
        if [len(answer) for answer in generated] != [new_tokens] * len(lengths):  # It only logs its errors.
            raise RuntimeError(f"generate_batch failed: {[result.error for result in results.values()]}")
        return generated

    return step


@dataclasses.dataclass(frozen=True)
class Model:
    kind: str
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)  # Beside the defaults of its config.
    dtype: torch.dtype = torch.float32
    stock: str = "sdpa"

    def build(self, tiny: bool) -> Any:
        kind = getattr(hf, self.kind, None) or getattr(modeling_qwen2_5_vl, self.kind)  # The tower is not exported.
        config = kind.config_class(**self.sizes)
        return kind._from_config(shrink(config, self.sizes) if tiny else config, dtype=self.dtype)


def widths(hidden: int, inner: int, heads: int, key_heads: int, layers: int) -> dict[str, Any]:
    """Of a decoder. The small vocabulary keeps the logits from dwarfing a few layers."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 32000}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 131072}


BF16 = torch.bfloat16
BERT, GPT2, SWIN = map(Model, ("BertForSequenceClassification", "GPT2LMHeadModel", "SwinForImageClassification"))
T5 = Model(
    "T5ForConditionalGeneration",
    {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12, "decoder_start_token_id": 0},
)
LLAMA = Model("LlamaForCausalLM", widths(2048, 5632, 32, 4, 22), BF16)
GPT_OSS = Model("GptOssForCausalLM", widths(2880, 2880, 64, 8, 4) | {"num_local_experts": 8}, BF16, "eager")
GEMMA2 = Model("Gemma2ForCausalLM", widths(2304, 9216, 8, 4, 4), BF16, "eager")
QWEN_VISION = Model(
    "Qwen2_5_VisionTransformerPretrainedModel",
    {"depth": 8, "hidden_size": 1280, "intermediate_size": 3420, "fullatt_block_indexes": [7]},
    BF16,
)
QWEN3, QWEN3_DEEPER = (
    Model("Qwen3ForCausalLM", widths(1024, 3072, 16, 8, layers) | {"use_sliding_window": False}, BF16)
    for layers in (4, 8)
)
QWEN3_FP32 = dataclasses.replace(QWEN3, dtype=torch.float32)


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    model: Model
    inputs: Callable[[int, int], Inputs]
    step: Callable[[Any, Inputs], Step]
    batch: int
    length: int
    turns: int = 7

    def build(self, device: torch.device, tiny: bool) -> tuple[Any, Step]:
        torch.manual_seed(0)
        batch, length = (min(self.batch, 3), min(self.length // 4, 128)) if tiny else (self.batch, self.length)
        with device:
            model, inputs = self.model.build(tiny), self.inputs(batch, length)
        return model, self.step(model.to(device), inputs)


CASES = {
    "bert": Case("BERT-base, bf16 training, 32 x 512 padded", BERT, classification, training_step, 32, 512),
    "bert-fp32": Case("BERT-base, fp32 inference, 32 x 512 padded", BERT, padded_text, inference_step, 32, 512),
    "gpt2": Case("GPT-2, bf16 training, 16 x 1024 padded", GPT2, language_modelling, training_step, 16, 1024),
    "t5": Case("T5-base, bf16 training, 32 x 512 padded", T5, translation, training_step, 32, 512),
    "swin": Case("Swin-T, bf16 training, 128 images", SWIN, images, training_step, 128, 0),
    "llama": Case("Llama 1.1B, bf16 training, 8192 packed", LLAMA, packed_documents, training_step, 1, 8192),
    "llama-generate": Case(
        "Llama 1.1B, bf16, 16 tokens after 8 x 4096 padded", LLAMA, prompts, generation_step, 8, 4096
    ),
    "gpt-oss": Case("gpt-oss, 4 layers of 8 experts, gradients, 4096 tokens", GPT_OSS, text, gradient_step, 1, 4096, 5),
    "gemma2": Case("Gemma 2 2B, 4 layers, gradients, 8192 tokens", GEMMA2, text, gradient_step, 1, 8192, 5),
    "qwen-vision": Case(
        "Qwen2.5-VL's vision tower, 8 layers, 4 images", QWEN_VISION, patches, inference_step, 4, 1036, 5
    ),
    "qwen3": Case("Qwen3 0.6B, 4 layers, gradients, 32k packed", QWEN3, many_documents, gradient_step, 1, 32768, 3),
    "generate-batch": Case(
        "Qwen3 0.6B, 8 layers, generate_batch, 16 x 4k to 8k",
        QWEN3_DEEPER,
        requests,
        batch_generation_step,
        16,
        8192,
        1,
    ),
    # Random weights leave near ties between tokens, which bf16 breaks by its rounding.
    "generate-batch-fp32": Case(
        "Qwen3 0.6B, 4 layers, generate_batch, fp32, 8 x 4k to 8k",
        QWEN3_FP32,
        requests,
        batch_generation_step,
        8,
        8192,
        1,
    ),
}


def select(model: Any, mode: str, stock: str) -> None:
    (sdpa_memeff.disable if mode == "stock" else sdpa_memeff.enable)()
    for part in model.modules():  # T5's encoder and decoder have their own copies of the config.
        if isinstance(part, hf.PreTrainedModel):
            part.set_attn_implementation("sdpa_memeff" if mode == "registered" else stock)


def measure(case: Case, device: torch.device, tiny: bool) -> dict[str, dict[str, Any]]:
    """A mode's first step pays for allocations and for cuDNN's plans, and is left out of its time."""
    model, step = case.build(device, tiny)
    generates = case.step is batch_generation_step
    modes = [mode for mode in MODES if mode != "enabled" or (case.model.stock == "sdpa" and not generates)]
    results: dict[str, dict[str, Any]] = {}
    outputs: dict[str, Any] = {}
    for mode in modes:
        select(model, mode, case.model.stock)
        with sdpa_memeff.record() as recording:
            outputs[mode] = step()
        results[mode] = {"taken": recording.taken, "passed_on": recording.passed_on}
    if generates:
        same = sum(ours == theirs for ours, theirs in zip(outputs["registered"], outputs["stock"]))
        results["registered"]["same_tokens"] = f"{same} of {len(outputs['stock'])}"
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    for mode in (1 if tiny else case.turns) * modes:
        select(model, mode, case.model.stock)
        results[mode]["peak_mib"] = peak_mib(lambda: times[mode].append(mean_ms(step, device, 1)), device)  # noqa: B023
    return {mode: row | {"ms": statistics.median(times[mode])} for mode, row in results.items()}


def markdown(results: dict[str, dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], mode: str) -> str:
        if mode not in row:
            return "" if row else "failed"
        speedup = f" ({row['stock']['ms'] / row[mode]['ms']:.2f}x)" if mode != "stock" else ""
        same = f", stock's tokens for {row[mode]['same_tokens']}" if "same_tokens" in row[mode] else ""
        return f"{row[mode]['ms']:.1f} ms{speedup}, {row[mode]['peak_mib'] / 1024:.1f} GiB{same}"

    rows = ([CASES[name].title, *(cell(row, mode) for mode in MODES)] for name, row in results.items())
    return table(["Model", *MODES.values()], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--tiny", action="store_true", help="only try the steps, at a size that suits a CPU")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available() and not args.tiny:
        parser.error("models of these sizes need a GPU")

    device = default_device()
    hf.logging.set_verbosity_error()
    results: dict[str, dict[str, Any]] = {name: {} for name in args.names or CASES}
    for name, row in results.items():
        try:
            row |= measure(CASES[name], device, args.tiny)
            print(f"{name}: {row}", file=sys.stderr, flush=True)
        except Exception:  # The other models' figures are still worth having.
            traceback.print_exc()
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    print(f"{device_name(device)}, torch {torch.__version__}, transformers {hf.__version__}\n")
    print(markdown(results))
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
