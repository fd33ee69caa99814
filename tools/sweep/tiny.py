"""A tiny model of any architecture, whose windows, caps and top-k choices matter within a few dozen tokens."""

import copy
import dataclasses
import re
from typing import Any

import torch
import transformers as hf
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
from transformers.models.auto import modeling_auto

from sweep import quirks

VOCABULARY = 1100
MOST_PARAMETERS = 50_000_000
HEADS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]

# The first pattern that matches a whole field's name gives its value, if it has a number by default.
SIZES = {
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"mamba_\w*heads": 8,
    r"mamba_d_head|mamba_head_dim": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?n_?groups?|topk_group|o_groups|n_shared_experts|first_k_dense_replace|num_dense_layers": 1,
    r"\w*(d_state|state_size)|mamba_chunk_size": 8,
    r"index(er)?_(top_?k|budget)|attention_chunk_size|sliding_window(_size)?|local_attention|attention_window_size": 8,
    r"index_block_size|index_kpool": 4,
    r"index_topk_blocks": 2,
    r"index_local_blocks": 1,
    r"\w*(experts_per_tok(en)?|top_?k(_experts)?|selected_experts|moe_k)": 2,
    r"\w*(num|n)_(local_|routed_)?experts": 4,
    r"(\w+_)?(key_value|kv)_heads|index(er)?_n_heads": 2,
    r"(\w+_)?(n_heads?|num_heads|attention_heads|key_heads|value_heads)": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|d_kv|kv_channels|query_pre_attn_scalar|\w+_lora_rank": 16,
    r"(\w+_)?(hidden_size|embed_dim|embedding_size|embedding_dim|d_model|hidden_dim)|n_embd|dim|lru_width": 64,
    r"(\w+_)?projection_dim|word_embed_proj_dim|vit_dim|hidden_size_per_layer_input": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|n_inner|mlp_dim": 32,
    r"attn_logit_softcapping": 1.5,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
UNSET = re.compile(r"head_dim|num_key_value_heads|vocab_size|n_\w+_experts|num_experts_per_tok")  # None will not do.
DEPTH = re.compile(r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth")


def model_types() -> list[str]:
    return sorted({name for head in HEADS for name in head})


def kind_of(model_type: str) -> Any:
    name = next(head[model_type] for head in HEADS if model_type in head)
    return getattr(hf, name if isinstance(name, str) else name[0])


def default_config(model_type: str) -> Any:
    default, config_class = hf.AutoConfig.for_model(model_type), kind_of(model_type).config_class
    return default if isinstance(default, config_class) else config_class()


def build(model_type: str, narrow: bool = True) -> tuple[Any, Any]:
    """The model's class and a config. Some configs tie their widths together, so that only the depth can shrink."""
    kind, config = kind_of(model_type), shrink(default_config(model_type), narrow=narrow)
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"its smallest config still has {size:,} parameters")
    return kind, config


def shrink(default: Any, given: dict[str, Any] | None = None, narrow: bool = True) -> Any:
    """`given` is what the config was made with, if anything."""
    fields = {f.name: vars(default)[f.name] for f in dataclasses.fields(default) if f.name in vars(default)}
    changed = dict(given or {})
    layers = _layers_of_each_kind(fields)
    for name, value in fields.items():
        is_number = type(value) in (int, float)
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if not narrow and "vocab" not in name:
            size = None
        if isinstance(value, hf.PreTrainedConfig):
            changed[name] = shrink(value, narrow=narrow).to_dict()
        elif value is None and size and UNSET.fullmatch(name):
            changed[name] = size
        elif name == "depths" and value:
            changed[name] = [min(depth, 2) for depth in value]
        elif is_number and DEPTH.fullmatch(name):
            changed[name] = min(value, len(layers))
        elif is_number and size is not None and value > 0:
            changed[name] = min(value, size)
        elif is_number and re.search(r"token_(id|index)$|^pad(ding)?_(idx|index)$", name) and value >= VOCABULARY:
            changed[name] = VOCABULARY - 1 - len(changed) % 50
        elif isinstance(value, list) and name == "eos_token_id":
            changed[name] = 2
        elif isinstance(value, (list, tuple)) and len(value) == fields.get("num_hidden_layers"):
            changed[name] = [value[layer] for layer in layers]
    if narrow:
        changed |= _tied(default, fields, changed) | copy.deepcopy(quirks.FIELDS.get(default.model_type, {}))
    return type(default)(**changed)


def _layers_of_each_kind(fields: dict[str, Any]) -> list[int]:
    depth = fields.get("num_hidden_layers")
    lists = [v for name, v in fields.items() if isinstance(v, list) and len(v) == depth and "type" in name]
    kinds = [str(kind) for kind in zip(*lists)]
    layers = sorted({kinds.index(kind) for kind in kinds})
    return layers if len(layers) > 1 else [0, 1][: depth if isinstance(depth, int) and depth else 2]


def _tied(default: Any, fields: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    """The fields that have to follow others."""
    tied: dict[str, Any] = {}
    heads = changed.get("num_attention_heads")
    if "num_key_value_heads" in changed and fields["num_key_value_heads"] == fields.get("num_attention_heads"):
        tied["num_key_value_heads"] = heads
    if type(heads) is int and "hidden_size" in changed:
        tied["num_attention_heads"] = 4
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        tied["head_dim"] = changed["qk_rope_head_dim"]
    if "use_sliding_window" in fields.keys() - changed.keys() and "layer_types" in changed:
        layer_types = [*changed["layer_types"][:-1], "sliding_attention"]
        tied |= {"use_sliding_window": True, "sliding_window": 8, "layer_types": layer_types}
    if (
        isinstance(fields.get("patch_size"), int)
        and isinstance(fields.get("image_size"), int)
        and "depths" not in fields
    ):
        tied["image_size"] = min(fields["image_size"], 4 * fields["patch_size"])
    if "fullatt_block_indexes" in fields:
        tied["fullatt_block_indexes"] = [1]
    if "index_block_size" in fields:  # MiniMax-M3 has no sparse layer by default.
        sparse = (
            "minimax_m3_sparse"
            if "minimax_m3_sparse" in LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
            else "indexed_attention"
        )
        tied["layer_types"] = ["full_attention", sparse]
    if "block_types" in fields:
        tied["block_types"] = ["recurrent", "attention"]
    if "attn_layer_period" in fields:
        tied |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if fields.get("rope_parameters") and "mrope_section" in (default.ignore_keys_at_rope_validation or ()):
        pairs = int(8 * fields["rope_parameters"].get("partial_rotary_factor", 1))
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        tied["rope_parameters"] = fields["rope_parameters"] | {"mrope_section": sections}
    return tied


@torch.no_grad()
def randomize(model: Any) -> None:
    """As initialised, attention is nearly uniform, and gates and sinks are zero, which would hide mistakes."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dim() > 1:
            parameter.normal_(0, max(*parameter.shape[1:], parameter[:1].numel() // 64, 16) ** -0.5)
        elif parameter.is_floating_point():
            parameter.nan_to_num_(0).clamp_(-8, 8).add_(0.2 * torch.randn_like(parameter))
