"""What the config of a model type needs beyond the rules of tiny.py, mostly because its defaults make no model."""

from typing import Any

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SECTIONS = _ROPE | {"mrope_section": [3, 3, 2]}
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_VOCABULARY = {"<image>": 1001, "IMGIMGAZ": 1002, "<|extra_200|>": 1003, "<|visual token 000000|>": 1004}
_CODEC = {"upsample_groups": 64, "num_filters": 4, "codebook_size": 16, "codebook_dim": 16, "num_quantizers": 2}
_SAM = {"output_channels": 64, "num_pos_feats": 32, "global_attn_indexes": [1], "window_size": 3}
_TOWER = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}

FIELDS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "bert-generation": {"is_decoder": True},
    "chameleon": {"vocabulary_map": _VOCABULARY},
    "chameleon_vqgan": {"base_channels": 32},
    "cohere_compass_text": _WINDOW
    | {"rope_parameters": dict.fromkeys(("sliding_attention", "full_attention"), _SECTIONS)},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma": {"vision_config": _TOWER | {"model_type": "gemma4_vision"}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "emu3": {"vocabulary_map": _VOCABULARY},
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128},
    "ernie4_5_vl_moe_text": {"rope_parameters": _SECTIONS, "moe_intermediate_size": [32, 16]},
    "esm": {"pad_token_id": 1, "mask_token_id": 4, "position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "janus_vqgan": {"base_channels": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimi": _CODEC | {"vector_quantization_hidden_dimension": 16, "sliding_window": 2},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "owlv2_text_model": {"max_position_embeddings": 32},
    "owlvit_text_model": {"max_position_embeddings": 32},
    "paddleocr_vl_text": {"rope_parameters": _SECTIONS},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "sam2_hiera_det_model": {"image_size": [64, 64], "hidden_size": 16, "embed_dim_per_stage": [16, 32, 64, 128]},
    "sam2_vision_model": {"backbone_channel_list": [128, 64, 32, 16]},
    "sam3_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam_hq_vision_model": _SAM,
    "sam_vision_model": _SAM,
    "step3p5": _WINDOW | {"num_sliding_attention_heads": 4},
    "wav2vec2-bert": {"feature_projection_input_dim": 80},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}
