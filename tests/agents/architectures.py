"""A tiny model of each type whose attention we compute, with a window wherever the type can have one."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
WHERE_KNOWN = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "linear_num_key_heads"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "max_window_layers"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **dict.fromkeys(("v_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_chunk_size"), 8),
    **dict.fromkeys(("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "chunk_size"), 8),
    "sliding_window": 5,
    "use_sliding_window": True,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OWN = {
    **dict.fromkeys(("cohere2", "cwm", "exaone4", "gemma3_text", "olmo3"), WINDOWED),
    **dict.fromkeys(("granitemoehybrid", "olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text"), HYBRID),
    **{kind: {"num_key_value_heads": 4} for kind in ("deepseek_v3", "glm4_moe_lite")},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": WINDOWED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 8,
    },
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen3_next": HYBRID,
    "smollm3": {"no_rope_layer_interval": 2},
}
STRETCHING = {"max_position_embeddings": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}


def config_of(kind, **options):
    known = vars(CONFIG_MAPPING[kind]())
    sizes = SIZES | {name: value for name, value in WHERE_KNOWN.items() if name in known}
    return CONFIG_MAPPING[kind](**sizes | OWN.get(kind, {}) | options)


def model_of(kind, **options):
    if kind == "qwen3_vl_text":  # It has no output layer of its own.
        return wrapped_model("qwen3_vl")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config_of(kind, **options)).eval()


EYES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 32}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WRAPPERS = {
    "gemma3": ("gemma3_text", {}, EYES),
    "gemma4": (
        "gemma4_text",
        {"pad_token_id": 0},
        EYES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mistral3": ("mistral", {}, EYES | {"head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", {}, QWEN_EYES),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, QWEN_EYES),
    "qwen3_vl": ("qwen3_vl_text", SECTIONS, QWEN_EYES | {"deepstack_visual_indexes": [0]}),
}
"""Models that also see: the type of the language model, its options, and those of the vision tower."""


def wrapped_model(kind):
    text, options, vision = WRAPPERS[kind]
    config = CONFIG_MAPPING[kind](
        text_config=config_of(text, **options).to_dict(), vision_config=dict(vision)
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()
