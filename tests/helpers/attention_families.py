"""Configs and tensor shapes of Gemma 4, gpt-oss, Mistral and GLM-4.7-Flash: small ones, or for a published config."""

import re

import numpy as np

# llama.cpp's converter cuts Gemma's embedding down to the tokenizer's size.
SMALL = {"vocab_size": 264, "hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 4096}
SLIDING, FULL = "sliding_attention", "full_attention"

GEMMA4 = SMALL | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 30,
    "intermediate_size": 352,
    "head_dim": 64,
    "global_head_dim": 128,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
        SLIDING: {"rope_type": "default", "rope_theta": 5000.0},
    },
}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "intermediate_size": 128,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
}
YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "rope_theta": 150000.0}
GPT_OSS = SMALL | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 30,
    "hidden_size": 288,
    "intermediate_size": 96,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_parameters": YARN | {"original_max_position_embeddings": 128, "truncate": False},
}
MISTRAL = SMALL | {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "sliding_window": 30,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
MINISTRAL = MISTRAL | {
    "model_type": "ministral",
    "architectures": ["MinistralForCausalLM"],
    "layer_types": [FULL, SLIDING],
}
MINISTRAL3 = MISTRAL | {
    "model_type": "ministral3",
    "architectures": ["Ministral3ForCausalLM"],
    "sliding_window": None,
    "rope_parameters": YARN
    | {"factor": 128.0, "original_max_position_embeddings": 32}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}
GLM = SMALL | {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "routed_scaling_factor": 1.8,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}


def _network(prefix, hidden, width):
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{prefix}.{part}_proj.weight": size for part, size in sizes.items()}


def _attention(hidden, width, kv_width, parts="qkvo"):
    sizes = {"q": (width, hidden), "k": (kv_width, hidden), "v": (kv_width, hidden), "o": (hidden, width)}
    return {f"self_attn.{part}_proj.weight": sizes[part] for part in parts}


def _norms(hidden, *names):
    return {f"{name}.weight": (hidden,) for name in names}


def _gemma_block(c, block):
    hidden, is_global = c["hidden_size"], c["layer_types"][block] == FULL
    shares = block >= c["num_hidden_layers"] - c["num_kv_shared_layers"]
    no_values = is_global and c["attention_k_eq_v"]
    size = c["global_head_dim" if is_global else "head_dim"]
    kv_heads = c["num_global_key_value_heads" if no_values else "num_key_value_heads"]
    parts = "qo" if shares else "qko" if no_values else "qkvo"
    shapes = _attention(hidden, c["num_attention_heads"] * size, kv_heads * size, parts)
    shapes |= {f"self_attn.{part}_norm.weight": (size,) for part in "qk" if part in parts}
    shapes |= _network("mlp", hidden, c["intermediate_size"] * (2 if shares and c["use_double_wide_mlp"] else 1))
    shapes |= _norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm") | {"layer_scalar": (1,)}
    if c.get("enable_moe_block"):
        experts, width = c["num_experts"], c["moe_intermediate_size"]
        shapes |= _norms(
            hidden, *(f"{side}_feedforward_layernorm_{i}" for side, i in [("pre", 2), ("post", 1), ("post", 2)])
        )
        shapes |= {
            "router.proj.weight": (experts, hidden),
            "router.scale": (hidden,),
            "router.per_expert_scale": (experts,),
        }
        shapes |= {"experts.gate_up_proj": (experts, 2 * width, hidden), "experts.down_proj": (experts, hidden, width)}
    if size := c["hidden_size_per_layer_input"]:
        shapes |= {"per_layer_input_gate.weight": (size, hidden), "per_layer_projection.weight": (hidden, size)}
        shapes |= _norms(hidden, "post_per_layer_input_norm")
    return shapes


def _plain_attention(c):
    return _attention(
        c["hidden_size"], *(c[f"num_{kind}_heads"] * c["head_dim"] for kind in ("attention", "key_value"))
    )


def _gpt_oss_block(c, block):
    hidden, experts, width = c["hidden_size"], c["num_local_experts"], c["intermediate_size"]
    shapes = _plain_attention(c) | {"mlp.router.weight": (experts, hidden)}
    shapes |= {name.replace("weight", "bias"): size[:1] for name, size in shapes.items()}
    for name, inputs, outputs in ("gate_up_proj", hidden, 2 * width), ("down_proj", width, hidden):
        shapes |= {f"mlp.experts.{name}": (experts, inputs, outputs), f"mlp.experts.{name}_bias": (experts, outputs)}
    return shapes | {"self_attn.sinks": (c["num_attention_heads"],)}


def _mistral_block(c, block):
    return _plain_attention(c) | _network("mlp", c["hidden_size"], c["intermediate_size"])


def _glm_block(c, block):
    hidden, heads, rank, latent = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    plain, turned, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    attention = {
        "q_a_proj": (rank, hidden),
        "q_a_layernorm": (rank,),
        "q_b_proj": (heads * (plain + turned), rank),
        "kv_a_proj_with_mqa": (latent + turned, hidden),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (hidden, heads * value),
    }
    shapes = {f"self_attn.{name}.weight": size for name, size in attention.items()}
    if block < c["first_k_dense_replace"]:
        return shapes | _network("mlp", hidden, c["intermediate_size"])
    experts, width = c["n_routed_experts"], c["moe_intermediate_size"]
    for expert in range(experts):
        shapes |= _network(f"mlp.experts.{expert}", hidden, width)
    shapes |= _network("mlp.shared_experts", hidden, width * c["n_shared_experts"])
    if block == c["num_hidden_layers"]:
        shapes |= _norms(hidden, "enorm", "hnorm", "shared_head.norm") | {"eh_proj.weight": (hidden, 2 * hidden)}
    return shapes | {"mlp.gate.weight": (experts, hidden), "mlp.gate.e_score_correction_bias": (experts,)}


def shapes_of(config):
    blocks = {"gemma4_text": _gemma_block, "gpt_oss": _gpt_oss_block, "glm4_moe_lite": _glm_block}
    block_shapes = blocks.get(config["model_type"], _mistral_block)
    hidden, vocabulary, count = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    shapes = {"embed_tokens.weight": (vocabulary, hidden)} | _norms(hidden, "norm")
    for block in range(count + config.get("num_nextn_predict_layers", 0)):
        own = block_shapes(config, block) | _norms(hidden, "input_layernorm", "post_attention_layernorm")
        shapes |= {f"layers.{block}.{name}": size for name, size in own.items()}
    if size := config.get("hidden_size_per_layer_input"):
        shapes["embed_tokens_per_layer.weight"] = (vocabulary, count * size)
        shapes["per_layer_model_projection.weight"] = (count * size, hidden)
        shapes |= _norms(size, "per_layer_projection_norm")
    head = {} if config["tie_word_embeddings"] else {"lm_head.weight": (vocabulary, hidden)}
    return {f"model.{name}": size for name, size in shapes.items()} | head


# Factors and offsets for random_tensor's values, so that attention is neither an average nor one key, scales stay
# away from 0, and gpt-oss's activations reach their limits.
_ADJUSTMENTS = {
    r"q_norm.weight$": (1 / 12, 0),
    r"layernorm_\d.weight$": (0.2, 1),
    r"layer_scalar$": (0.1, 0.7),
    r"per_expert_scale$": (0.3, 1),
    r"router.scale$": (4, 16),
    r"q_(b_)?proj.weight$": (2, 0),
    r"sinks$": (2, 5),
    r"mlp.experts.gate_up_proj$": (3, 0),
    r"mlp.experts.down_proj$": (0.15, 0),
    r"gate_up_proj_bias$": (15, 0),
    r"(router|_proj)\.bias$": (0.5, 0),
}


def adjust(name, values):
    for pattern, (factor, offset) in _ADJUSTMENTS.items():
        if re.search(pattern, name):
            return values * factor + offset
    return values


def as_mxfp4(tensors):
    """gpt-oss's experts in the published form, with random codes. Returns those tensors, and the floats they mean."""
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    packed, floats, rng = dict(tensors), dict(tensors), np.random.default_rng(0)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        experts, inputs, outputs = tensors[name].shape
        codes = rng.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        usual = 127 + round(np.log2(packed.pop(name).std() / 3))
        exponents = rng.integers(usual - 1, usual + 2, codes.shape[:-1], np.uint8)
        packed |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
        values = np.ldexp(np.concatenate([magnitudes, -magnitudes])[codes], exponents[..., None].astype(int) - 127)
        floats[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2)
    return packed, floats


CONFIGS = {
    "gemma4": GEMMA4,
    "gemma4-moe": GEMMA4_MOE,
    "gemma4-small": GEMMA4_SMALL,
    "gpt-oss": GPT_OSS,
    "mistral": MISTRAL,
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "glm4-moe-lite": GLM | {"num_nextn_predict_layers": 1},
    # The published size of latent, which is the only one that a GPU takes.
    "glm4-wide": GLM | {"num_nextn_predict_layers": 1, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
}
