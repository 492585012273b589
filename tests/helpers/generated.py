"""Configs of the families that only transformers' classes write for the tests: mixtures of experts, and Nemotron-H."""

from dataclasses import replace

from helpers.checkpoints import QWEN3, QWEN35, config_of, with_vision

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 256}

QWEN35_MOE = with_vision(
    config_of(replace(QWEN35, blocks=2, head_size=256, tied=False))
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "num_experts": 8, "shared_expert_intermediate_size": 512}
) | {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}

QWEN3_MOE = (
    config_of(QWEN3)
    | EXPERTS
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8, "norm_topk_prob": True}
)

NEMOTRON_H = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "M-M*-",
    "vocab_size": 272,
    "hidden_size": 320,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
    "tie_word_embeddings": False,
}

NEMOTRON_H_MOE = (
    NEMOTRON_H
    | EXPERTS
    | {
        "hybrid_override_pattern": "MEM*E",
        "mamba_head_dim": 64,
        "moe_intermediate_size": 192,
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 384,
        "routed_scaling_factor": 2.5,
    }
)
