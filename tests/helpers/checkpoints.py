"""Small random checkpoints with a byte tokenizer and a ChatML template, written without torch.

    write_folder(tmp_path / "model")                       # Qwen3.5, BF16
    write_gguf(tmp_path / "model.gguf", LLAMA, "Q8_0")     # the same weights as the folder of that shape and seed
    write_folder(path, replace(QWEN35, value_heads=6), seed=1, edit=lambda config, tensors: ...)

Their replies are noise, of any bytes, and end only at a token limit or by chance.
"""

import json
from dataclasses import dataclass, replace

import gguf
import numpy as np

QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Ids 0 to 255 are the bytes, 256 is two spaces, and these follow. The rest of the vocabulary is padding.
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOKEN_IDS = {token: 257 + i for i, token in enumerate(CONTROL_TOKENS + MARKUP_TOKENS)}


@dataclass(frozen=True)
class Shape:
    family: str = "qwen3_5"  # or qwen3, qwen2 or llama
    blocks: int = 4
    hidden: int = 256
    ffn: int = 512
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    key_heads: int = 2
    value_heads: int = 4
    linear_size: int = 128
    attention_interval: int = 2
    vocabulary: int = 272
    context: int = 4096
    tied: bool = True
    template: str = CHAT_TEMPLATE

    def is_recurrent(self, block):
        return self.family == "qwen3_5" and (block + 1) % self.attention_interval != 0


QWEN35 = Shape()
QWEN3 = replace(QWEN35, family="qwen3", blocks=2, head_size=128)
QWEN2 = replace(QWEN35, family="qwen2", blocks=2)
LLAMA = replace(QWEN35, family="llama", blocks=2)
THETA = 100000.0


def _byte_characters():
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]


ORDINARY_TOKENS = [*_byte_characters(), "ĠĠ"]
MERGES = ["Ġ Ġ"]


def write_tokenizer(folder, template=CHAT_TEMPLATE):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": QWEN35_SPLIT}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": token in CONTROL_TOKENS, **flags} for token, i in TOKEN_IDS.items()
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(ORDINARY_TOKENS)}, "merges": MERGES},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def config_of(shape):
    config = {
        "model_type": shape.family,
        "architectures": [shape.family.capitalize() + "ForCausalLM"],
        "num_hidden_layers": shape.blocks,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "eos_token_id": TOKEN_IDS["<|im_end|>"],
        "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
    }
    if shape.family == "qwen3_5":
        config["rope_parameters"]["partial_rotary_factor"] = 0.25
        config |= {
            "model_type": "qwen3_5_text",
            "layer_types": [
                "linear_attention" if shape.is_recurrent(i) else "full_attention" for i in range(shape.blocks)
            ],
            "full_attention_interval": shape.attention_interval,
            "linear_num_key_heads": shape.key_heads,
            "linear_num_value_heads": shape.value_heads,
            "linear_key_head_dim": shape.linear_size,
            "linear_value_head_dim": shape.linear_size,
            "linear_conv_kernel_dim": 4,
        }
    return config


def with_vision(text_config, **vision):
    """A Qwen3.5 config in the published form, in which the text model is one part."""
    return {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": text_config["tie_word_embeddings"],
        "text_config": {key: value for key, value in text_config.items() if key != "architectures"},
        "vision_config": {"depth": 1, "hidden_size": 64, "out_hidden_size": text_config["hidden_size"]} | vision,
    }


# Each tensor of a block: its name in a folder, and in GGUF.
BLOCK_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.q_proj.bias": "attn_q.bias",
    "self_attn.k_proj.bias": "attn_k.bias",
    "self_attn.v_proj.bias": "attn_v.bias",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}
OUTER_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}


def _mixer_shapes(shape, block):
    hidden = shape.hidden
    if shape.is_recurrent(block):
        width = shape.value_heads * shape.linear_size
        channels = 2 * shape.key_heads * shape.linear_size + width
        return {
            "linear_attn.in_proj_qkv.weight": (channels, hidden),
            "linear_attn.in_proj_z.weight": (width, hidden),
            "linear_attn.in_proj_b.weight": (shape.value_heads, hidden),
            "linear_attn.in_proj_a.weight": (shape.value_heads, hidden),
            "linear_attn.out_proj.weight": (hidden, width),
            "linear_attn.conv1d.weight": (channels, 1, 4),
            "linear_attn.A_log": (shape.value_heads,),
            "linear_attn.dt_bias": (shape.value_heads,),
            "linear_attn.norm.weight": (shape.linear_size,),
        }
    width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    shapes = {
        "self_attn.q_proj.weight": (2 * width if shape.family == "qwen3_5" else width, hidden),
        "self_attn.k_proj.weight": (kv_width, hidden),
        "self_attn.v_proj.weight": (kv_width, hidden),
        "self_attn.o_proj.weight": (hidden, width),
    }
    if shape.family == "qwen2":
        shapes |= {f"self_attn.{part}_proj.bias": shapes[f"self_attn.{part}_proj.weight"][:1] for part in "qkv"}
    elif shape.family != "llama":
        shapes |= {"self_attn.q_norm.weight": (shape.head_size,), "self_attn.k_norm.weight": (shape.head_size,)}
    return shapes


def tensor_shapes(shape):
    shapes = {"model.embed_tokens.weight": (shape.vocabulary, shape.hidden), "model.norm.weight": (shape.hidden,)}
    if not shape.tied:
        shapes["lm_head.weight"] = (shape.vocabulary, shape.hidden)
    for block in range(shape.blocks):
        parts = _mixer_shapes(shape, block) | {
            "input_layernorm.weight": (shape.hidden,),
            "post_attention_layernorm.weight": (shape.hidden,),
            "mlp.gate_proj.weight": (shape.ffn, shape.hidden),
            "mlp.up_proj.weight": (shape.ffn, shape.hidden),
            "mlp.down_proj.weight": (shape.hidden, shape.ffn),
        }
        shapes |= {f"model.layers.{block}.{name}": size for name, size in parts.items()}
    return shapes


def norm_is_offset(family, name):
    """Whether a folder stores this tensor less 1."""
    return family == "qwen3_5" and name.endswith("norm.weight") and "linear_attn" not in name


def random_tensor(rng, family, name, size):
    """Values that keep activations near 1 and leave no norm, bias or rate at a value that would hide a mistake."""
    values = rng.standard_normal(size, dtype=np.float32)
    if name.endswith(("norm.weight", "norm_f.weight")):
        values = values * 0.2 + (0 if norm_is_offset(family, name) else 1)
    elif name.endswith("correction_bias"):
        values *= 0.2
    elif name.endswith("A_log"):
        values -= 2
    elif len(size) > 1:
        values *= (2 if "embed" in name or "lm_head" in name else 1) * size[-1] ** -0.5
    if name.endswith("q_proj.weight" if family in ("llama", "qwen2", "nemotron_h") else "q_norm.weight"):
        values = values * 3 + 2 * norm_is_offset(family, name)  # or attention is a plain average, and positions idle
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)  # exact in BF16


def random_tensors(shape, seed=0):
    rng = np.random.default_rng(seed)
    return {name: random_tensor(rng, shape.family, name, size) for name, size in tensor_shapes(shape).items()}


def write_safetensors(path, tensors, dtype="BF16", data_alignment=8):
    """Written here because the library's numpy side has no BF16, and always aligns the data."""
    encode = {
        "BF16": lambda values: (values.view(np.uint32) >> 16).astype(np.uint16),
        "F16": lambda values: values.astype(np.float16),
        "F32": lambda values: values,
    }[dtype]
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        integers = {"uint8": "U8", "uint32": "U32", "int64": "I64", "void8": "F8_E4M3"}.get(values.dtype.name)
        data += (values if integers else encode(np.ascontiguousarray(values, np.float32))).tobytes()
        header[name] = {"dtype": integers or dtype, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * ((data_alignment - len(text)) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(folder, shape=QWEN35, dtype="BF16", *, seed=0, shards=1, edit=None):
    """`edit(config, tensors)` may change either before it is written."""
    config, tensors = config_of(shape), random_tensors(shape, seed)
    if edit:
        edit(config, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, shape.template)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in tensors if files[name] == file}, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def gguf_order(shape, name, size):
    """For each axis of a folder's tensor, which of its indices GGUF stores at each place."""
    order = [np.arange(length) for length in size]
    if shape.family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        order[0] = order[0].reshape(-1, 2, shape.head_size // 2).swapaxes(1, 2).ravel()
    elif "linear_attn" in name and not name.endswith("norm.weight"):
        axis = order[1 if "out_proj" in name else 0]
        values = axis[-shape.value_heads * shape.linear_size :]  # of qkv and conv, the values come last
        values[:] = values.reshape(shape.key_heads, shape.value_heads // shape.key_heads, -1).swapaxes(0, 1).flatten()
    return np.ix_(*order)


def gguf_name(shape, name):
    if name in OUTER_NAMES:
        return OUTER_NAMES[name]
    _, _, block, part = name.split(".", 3)
    part = BLOCK_NAMES[part]
    return f"blk.{block}.{part.replace('ffn_norm', 'post_attention_norm') if shape.family == 'qwen3_5' else part}"


FUSED_NAMES = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def _gguf_tensors(shape, seed, fused):
    tensors = {}
    for name, values in random_tensors(shape, seed).items():
        values = values[gguf_order(shape, name, values.shape)] + np.float32(norm_is_offset(shape.family, name))
        if name.endswith("A_log"):
            values = -np.exp(values.astype(np.float64)).astype(np.float32)
        tensors[gguf_name(shape, name)] = values[:, 0] if values.ndim == 3 else values
    for block in filter(shape.is_recurrent, range(shape.blocks) if fused else []):
        for whole, parts in FUSED_NAMES.items():
            rows = [tensors.pop(f"blk.{block}.{part}.weight") for part in parts]
            tensors[f"blk.{block}.{whole}.weight"] = np.concatenate(rows)
    return tensors


def _gguf_keys(shape):
    keys = {
        "block_count": shape.blocks,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": THETA,
    }
    if shape.family == "qwen3_5":
        keys |= {
            "rope.dimension_count": shape.head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": shape.attention_interval,
            "ssm.conv_kernel": 4,
            "ssm.state_size": shape.linear_size,
            "ssm.group_count": shape.key_heads,
            "ssm.time_step_rank": shape.value_heads,
            "ssm.inner_size": shape.value_heads * shape.linear_size,
        }
    return keys


def add_gguf_tokenizer(writer, shape, more_control=()):
    tokens = [*ORDINARY_TOKENS, *TOKEN_IDS, *more_control]
    padding = [f"[PAD{i}]" for i in range(len(tokens), shape.vocabulary)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(ORDINARY_TOKENS)
        + [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS)
        + [gguf.TokenType.USER_DEFINED] * len(MARKUP_TOKENS)
        + [gguf.TokenType.CONTROL] * len(more_control)
        + [gguf.TokenType.UNUSED] * len(padding)
    )
    writer.add_token_merges(MERGES)
    writer.add_eos_token_id(TOKEN_IDS["<|im_end|>"])
    writer.add_chat_template(shape.template)


def _encode(values, kind, rng):
    """The gguf package cannot quantise to every type, so the others get random codes under a small scale."""
    try:
        return gguf.quants.quantize(values, kind)
    except NotImplementedError:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (values.size // block_values, block_bytes), dtype=np.uint8)
    if kind.name == "NVFP4":
        blocks[:, :4] = rng.integers(0, 24, (len(blocks), 4))
        return blocks.reshape(len(values), -1)
    if kind.name == "IQ1_M":  # its scale is the top nibbles of the last four words
        blocks[:, 55] = blocks[:, 55] & 15 | 0x10
        return blocks.reshape(len(values), -1)
    place = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(kind.name, 0)
    scales = blocks[:, place : place + (4 if kind.name in ("Q2_K", "Q4_K", "Q5_K") else 2)].view(np.float16)
    scales[:] = (
        rng.uniform(0.5, 1, scales.shape) * [1, {"Q4_K": 7.5, "Q5_K": 15.5}.get(kind.name, 1)][: scales.shape[1]]
    )
    scales[:] = scales.astype(np.float32) * values.std() / gguf.quants.dequantize(blocks, kind).std()
    return blocks.reshape(len(values), -1)


def write_gguf(
    path, shape=QWEN35, matrix_type="BF16", *, seed=0, fused=False, tensors_a_file=0, edit=None, add_tokenizer=None
):
    """`edit(keys, tensors)` may change either; keys lack the architecture's name. Returns the first file's path."""
    keys, tensors = _gguf_keys(shape), _gguf_tensors(shape, seed, fused)
    if edit:
        edit(keys, tensors)
    architecture = keys.pop("general.architecture", shape.family.replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_a_file)
    for key, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(
            key if key.startswith(("general.", "prism.")) else f"{architecture}.{key}", value, value_type
        )
    (add_tokenizer or add_gguf_tokenizer)(writer, shape)
    rng = np.random.default_rng(seed)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[matrix_type if values.ndim == 2 and "conv1d" not in name else "F32"]
        writer.add_tensor(name, _encode(values, kind, rng), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first
