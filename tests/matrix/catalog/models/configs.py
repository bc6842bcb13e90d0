"""Small configs with each family's fields. The sizes differ, so that a mix-up shows."""

BASE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 640}
BASE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 48}
LLAMA = BASE | {"model_type": "llama"}
QWEN_MOE = BASE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
QWEN_MOE |= {"moe_intermediate_size": 96}
DEEPSEEK = {key: BASE[key] for key in ("num_hidden_layers", "hidden_size", "intermediate_size")} | {
    "model_type": "deepseek_v3",
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 192,
    "kv_lora_rank": 80,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 96,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
}
MIXTRAL = BASE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA4 = BASE | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_LINEAR |= {"linear_value_head_dim": 24, "shared_expert_intermediate_size": 160}
QWEN_HYBRID = QWEN_MOE | _LINEAR | {"model_type": "qwen3_5_moe_text"}
NEMOTRON = BASE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 16,
    "n_routed_experts": 8,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "moe_latent_size": 64,
    "num_experts_per_tok": 2,
}
_KDA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 4, "head_dim": 24}

FAMILIES = {
    "llama": LLAMA,
    "deepseek": DEEPSEEK,
    "deepseek with a plain query": DEEPSEEK | {"q_lora_rank": None},
    "glm-5": DEEPSEEK
    | {"model_type": "glm_moe_dsa", "index_n_heads": 4, "index_head_dim": 32}
    | {"indexer_types": ["full", "shared", "full", "shared"]},
    "glm-4.5": QWEN_MOE | {"model_type": "glm4_moe", "n_routed_experts": 8},
    "kimi linear": DEEPSEEK
    | {"model_type": "kimi_linear", "num_experts": 16, "linear_attn_config": _KDA}
    | {"num_shared_experts": 2, "q_lora_rank": None},
    "qwen3": QWEN_MOE | {"num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3.5": QWEN_HYBRID,
    "qwen3-next": QWEN_HYBRID | {"model_type": "qwen3_next", "full_attention_interval": 2},
    "mixtral": MIXTRAL,
    "gpt-oss": MIXTRAL | {"model_type": "gpt_oss"},
    "minimax-m2": MIXTRAL | {"model_type": "minimax_m2"},
    "llama-4": MIXTRAL
    | {"model_type": "llama4_text", "interleave_moe_layer_step": 2, "intermediate_size_mlp": 896},
    "gemma-3 with its defaults": {"model_type": "gemma3_text", "hidden_size": 256},
    "gemma-4": GEMMA4,
    "gemma-4 sharing its keys": GEMMA4
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "enable_moe_block": False}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "nemotron-h": NEMOTRON,
    "ministral3": BASE | {"model_type": "ministral3"},
}
