"""Times whole training steps and generation of transformers models, with and without sdpa_memeff.

The models have their published sizes and random weights, so nothing is downloaded. Each runs three ways: on stock
PyTorch, after sdpa_memeff.enable() alone, and with attn_implementation="sdpa_memeff" as well. They take turns,
because the host's speed drifts.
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

import sdpa_memeff
import sdpa_memeff.transformers
from benchmarks.report import table
from sdpa_memeff._diagnostics.measure import Step, default_device, device_name, mean_ms, peak_mib

MODES = {"stock": "Stock", "enabled": "enable()", "registered": "attn_implementation"}
TURNS = 7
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
    text = tokens(batch, len(positions))
    return {"input_ids": text, "labels": text, "position_ids": positions.expand(batch, -1), "use_cache": False}


def prompts(batch: int, length: int) -> Inputs:
    text = {"input_ids": tokens(batch, length), "attention_mask": right_padding(batch, length).flip(-1)}
    return text | {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}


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


def inference_step(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(lambda: model(**inputs))


def generation_step(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return lambda: model.generate(**inputs)


def bert() -> Any:
    return hf.BertForSequenceClassification(hf.BertConfig())


def gpt2() -> Any:
    return hf.GPT2LMHeadModel(hf.GPT2Config())


def t5() -> Any:
    config = hf.T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=12, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def llama() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = hf.LlamaConfig(num_hidden_layers=22, max_position_embeddings=16384, **sizes)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def swin() -> Any:
    return hf.SwinForImageClassification(hf.SwinConfig())


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    model: Callable[[], Any]
    inputs: Callable[[int, int], Inputs]
    step: Callable[[Any, Inputs], Step]
    batch: int
    length: int

    def build(self, device: torch.device) -> tuple[Any, Step]:
        torch.manual_seed(0)
        with device:
            model, inputs = self.model(), self.inputs(self.batch, self.length)
        return model, self.step(model.to(device), inputs)


CASES = {
    "bert": Case("BERT-base, bf16 training, 32 x 512 padded", bert, classification, training_step, 32, 512),
    "bert-fp32": Case("BERT-base, fp32 inference, 32 x 512 padded", bert, padded_text, inference_step, 32, 512),
    "gpt2": Case("GPT-2, bf16 training, 16 x 1024 padded", gpt2, language_modelling, training_step, 16, 1024),
    "t5": Case("T5-base, bf16 training, 32 x 512 padded", t5, translation, training_step, 32, 512),
    "swin": Case("Swin-T, bf16 training, 128 images", swin, images, training_step, 128, 0),
    "llama": Case("Llama 1.1B, bf16 training, 8192 packed", llama, packed_documents, training_step, 1, 8192),
    "llama-generate": Case(
        "Llama 1.1B, bf16, 16 tokens after 8 x 4096 padded", llama, prompts, generation_step, 8, 4096
    ),
}


def select(model: Any, mode: str) -> None:
    (sdpa_memeff.disable if mode == "stock" else sdpa_memeff.enable)()
    for part in model.modules():  # T5's encoder and decoder have their own copies of the config.
        if isinstance(part, hf.PreTrainedModel):
            part.set_attn_implementation("sdpa_memeff" if mode == "registered" else "sdpa")


def measure(case: Case, device: torch.device) -> dict[str, dict[str, float]]:
    """A mode's first step pays for allocations and for cuDNN's plans, and is left out of its time."""
    model, step = case.build(device)
    results: dict[str, dict[str, float]] = {}
    for mode in MODES:
        select(model, mode)
        with sdpa_memeff.record() as recording:
            step()
        results[mode] = {"peak_mib": peak_mib(step, device), "taken": recording.taken, "passed_on": recording.passed_on}
    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    for mode in TURNS * [*MODES]:
        select(model, mode)
        times[mode].append(mean_ms(step, device, 1))
    return {mode: row | {"ms": statistics.median(times[mode])} for mode, row in results.items()}


def markdown(results: dict[str, dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], mode: str) -> str:
        if not row:
            return "failed"
        speedup = f" ({row['stock']['ms'] / row[mode]['ms']:.2f}x)" if mode != "stock" else ""
        return f"{row[mode]['ms']:.1f} ms{speedup}, {row[mode]['peak_mib'] / 1024:.1f} GiB"

    rows = ([CASES[name].title, *(cell(row, mode) for mode in MODES)] for name, row in results.items())
    return table(["Model", *MODES.values()], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--json", type=Path, help="write the results here")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("models of these sizes need a GPU")

    device = default_device()
    hf.logging.set_verbosity_error()
    results: dict[str, dict[str, Any]] = {name: {} for name in args.names or CASES}
    for name, row in results.items():
        try:
            row |= measure(CASES[name], device)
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
