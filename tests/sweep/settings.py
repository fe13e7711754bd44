"""The sizes of the tiny models, and what single types need beside them. A value of `...` leaves a setting unset."""

WINDOW, LIMIT = 7, 64  # every conversation passes the window, and only the long one passes the limit

_NAMES = {
    "layers": "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks",
    384: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    LIMIT: "attention_chunk_size index_topk keep_window_size indexer_budget original_max_position_embeddings",
    32: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim out_hidden_size "
    "input_embedding_size output_embedding_size lru_width projection_dim text_hidden_size adapter_out_dim "
    "adapter_in_dim adapter_input_size projector_hidden_size projection_hidden_dim output_channels moe_hidden_size "
    "latent_channels base_channels codebook_dim codebook_size num_embeddings image_token_embed_dim ple_embed_dim",
    24: "intermediate_size ffn_dim n_inner ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size expert_ffn_hidden_size decoder_ffn_dim "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size encoder_ffn_dim dff d_inner dim_ff mlp_dim "
    "first_dense_intermediate_size shared_experts_intermediate_size mlp_only_intermediate_size share_expert_dim "
    "alignment_intermediate_size projection_intermediate_size downsample_hidden_size",
    16: "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input index_head_dim indexer_head_dim "
    "hc_lowrank laurel_rank adapter_rank",
    8: "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim swa_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size kv_channels "
    "query_pre_attn_scalar block_multiple_of log_scaling_n_floor mamba_n_heads mamba_d_head mamba_num_heads "
    "mamba_head_dim local_attention index_block_size",
    WINDOW: "sliding_window window_size sliding_window_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads rotary_dim "
    "swa_num_attention_heads num_sliding_attention_heads index_n_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads swa_num_key_value_heads",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers n_shared_experts num_res_blocks",
    # The caps are low, so that leaving one out shows.
    3.0: "final_logit_softcapping",
    1.5: "attn_logit_softcapping clip_qkv",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
# These are also set where they default to None.
UNSET = {"head_dim", "num_key_value_heads", "sliding_window", "clip_qkv"}
UNSET |= {name for name in SIZES if "expert" in name or "softcapping" in name}


def _layers(*kinds, name="layer_types"):
    return {"num_hidden_layers": len(kinds), name: list(kinds)}


def _rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


SLIDING, FULL = "sliding_attention", "full_attention"
_SHARED_KV = _layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KV | {"use_double_wide_mlp": True, "global_head_dim": 16, "per_layer_config": ...}
_MROPE = _rope(mrope_section=[2, 1, 1])
_DECODER = {"is_decoder": True}
_ENCODERS = """bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta
    roberta-prelayernorm roformer xlm-roberta xlm-roberta-xl"""
_MROPES = """qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text glm_ocr_text paddleocr_vl_text"""
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
_QUERY_SCALE = {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5, "factor": 16.0}

SETTINGS = {
    **dict.fromkeys(_ENCODERS.split(), _DECODER),
    **dict.fromkeys(_MROPES.split(), _MROPE),
    "apertus1p5": {"image_token_offset": 320, "audio_token_offset": 352},
    "blt": {
        "encoder_hash_byte_group_vocab": 32,
        "encoder_config": {"hidden_size_global": 32},
        "decoder_config": {"hidden_size_global": 32},
    },
    **{name: {"vocabulary_map": {"<image>": 383}} for name in ("chameleon", "emu3")},
    "cohere_compass_text": {"rope_parameters": {FULL: _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 1.5}},
    "deepseek_ocr2_text": _layers("dense", "sparse", name="mlp_layer_types"),
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, **_layers(*[SLIDING, "mlp"] * 3)},
    "dots3_note_text": {"per_layer_config": ..., **{f"swa_{name}": size for name, size in _LATENT.items()}},
    "dots3_note_vision_encoder": {"per_layer_config": ...},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [24, 16], **_rope(mrope_section=[1, 1, 2])},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARED_KV,
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": _rope(mrope_section=[1, 1, 0], partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.5},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        "vision_config": {"hidden_size": 64},
    },
    "granitemoehybrid": _layers("linear_attention", FULL),
    "hunyuan_vl_text": _rope(mrope_section=[1, 1, 1, 1]),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "kolibri1_1": _layers(SLIDING, "indexed_attention")
    | {"head_dim": 16, "index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2": _layers("conv", FULL, "conv") | {"full_attn_idxs": ...},
    "lfm2_moe": _layers("conv", FULL, "conv"),
    "llama4_vision_model": dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    "llama4_text": {"num_hidden_layers": 2, "moe_layers": [1], "no_rope_layers": [1, 0], "floor_scale": LIMIT},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "ministral3": _rope("yarn", **_QUERY_SCALE),
    "mistral_large4_text": {"num_hidden_layers": 2},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "molmo2_text": {"num_hidden_layers": 2},
    "molmo3_text": {"num_hidden_layers": 2},
    "moshi": {"sliding_window": 256},  # as published, it is as long as the positions go
    # These have no window, though transformers' cache would apply one.
    **{name: {"sliding_window": None} for name in ("qwen3_vl_moe_text", "qwen3_omni_moe_text")},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 383},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 383},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "phi4_multimodal_audio": dict.fromkeys(
        ["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 32
    ),
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": LIMIT,
        "indexer_compress_ratio": 4,
    },
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": _DECODER | {"axial_pos_embds": False},
    "roc_bert": _DECODER | {"shape_vocab_size": 32},
    "xmod": _DECODER | {"default_language": "en_XX"},
    "zamba": _layers("linear_attention", "hybrid", "hybrid", name="layers_block_type")
    | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}

# No model of these types reads text alone. The sweep offers their default config, which must be refused.
NO_TEXT_MODEL = """blip blip-2 diffusion_gemma evolla florence2 gemma4_assistant gemma4_unified_assistant idefics
    instructblip instructblipvideo kosmos-2 musicgen musicgen_melody pi0 pi05 pix2struct pp_formulanet t5gemma2 udop
    vision-encoder-decoder""".split()  # noqa: SIM905
NEED_TIMM = ["fast_vlm", "gemma3n", "perception_lm"]

_LONG_ROPE = {"short_factor": [1, 1.5, 2, 3], "long_factor": [9] * 4, "original_max_position_embeddings": LIMIT}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
_LARGE_GEMMA4 = {
    "enable_moe_block": True,
    "moe_intermediate_size": 24,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
# Published models that differ from their type's default config, by a name of their own: the type and its settings.
VARIANTS = {
    "gemma4-moe": ("gemma4", {"text_config": _LARGE_GEMMA4}),
    "gemma4-towers": ("gemma4", {"vision_config": {}, "audio_config": {}}),
    "ministral3-wrapped": ("mistral3", {"text_config": "ministral3"}),
    "olmo3-yarn": ("olmo3", {"rope_parameters": {FULL: _YARN, SLIDING: _rope()["rope_parameters"]}}),
    "llama-dynamic": ("llama", _rope("dynamic", factor=4.0) | {"max_position_embeddings": LIMIT}),
    "phi3-longrope": ("phi3", _rope("longrope", **_LONG_ROPE)),
    "granite4-dense": (
        "granitemoehybrid",
        _layers(FULL, FULL) | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "falcon-alibi": ("falcon", {"alibi": True}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "bert-encoder": ("bert", {"is_decoder": False}),
    "gemma3-bidirectional": ("gemma3_text", {"use_bidirectional_attention": True}),
}
