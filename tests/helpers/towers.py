"""Small vision models in which every tensor is random, and the conversations that they are checked on."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from helpers import attention_families, checkpoints, families, pictures
from helpers.embedders import with_biases, write_json
from tokenizers import Tokenizer

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_TOKENS]
# Like the first that SmolVLM was published with, it takes only lists.
IDEFICS_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
GEMMA_TOKENS = ["<|image|>", "<|image>", "<image|>"]
GEMMA_TEMPLATE = QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<|image|>")
FIRST_ADDED = max(checkpoints.TOKEN_IDS.values()) + 1
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SHAPE = replace(checkpoints.QWEN35, hidden=128, ffn=192, key_heads=1, value_heads=2, vocabulary=320, context=8192)


def random_tower(prefix, shapes):
    rng = np.random.default_rng(1)
    tensors = {}
    for name, size in shapes.items():
        values = rng.standard_normal(size, dtype=np.float32)
        if len(size) == 1:
            values = values * 0.2 + name.endswith("weight")
        elif "pos" not in name:
            values *= np.prod(size[1:]) ** -0.5 * (1.5 if "qkv" in name or "q_proj" in name else 1)
        tensors[prefix + name] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)  # exact in BF16
    return tensors


def add_tokens(folder, tokens):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))


def qwen_tower(text_hidden, hidden=144, heads=2):
    """The settings and the tensors. Heads of 72, and a network that is no multiple of 32, are as in the large tower."""
    ffn = 200
    config = {"depth": 2, "hidden_size": hidden, "num_heads": heads, "intermediate_size": ffn, "patch_size": 16}
    config |= {"num_position_embeddings": 49, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}
    config |= {"out_hidden_size": text_hidden, "hidden_act": "gelu_pytorch_tanh"}
    block = {"norm1": (hidden,), "norm2": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"mlp.linear_fc1": (ffn, hidden), "mlp.linear_fc2": (hidden, ffn)}
    modules = {f"blocks.{i}.{name}": size for i in range(2) for name, size in block.items()}
    modules |= {"patch_embed.proj": (hidden, 3, 2, 16, 16), "merger.norm": (hidden,)}
    modules |= {"merger.linear_fc1": (4 * hidden, 4 * hidden), "merger.linear_fc2": (text_hidden, 4 * hidden)}
    return config, random_tower("model.visual.", with_biases(modules) | {"pos_embed.weight": (49, hidden)})


def finish_qwen(folder):
    add_tokens(folder, QWEN_TOKENS)
    size = {"shortest_edge": 65536, "longest_edge": 1 << 24}
    settings = {"size": size, "patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    write_json(folder / "preprocessor_config.json", settings | HALVES)
    return folder


def qwen_token_ids(first=FIRST_ADDED):
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    return {name: first + i for i, name in enumerate(names)}


def write_qwen(folder, template=QWEN_TEMPLATE, edit=None, **tower):
    def add_tower(config, tensors):
        vision, weights = qwen_tower(SHAPE.hidden, **tower)
        config["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
        whole = checkpoints.with_vision(config, **vision) | qwen_token_ids()
        config.clear()
        config |= whole
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors |= weights
        if edit:
            edit(config, tensors)

    return finish_qwen(checkpoints.write_folder(folder, replace(SHAPE, template=template), edit=add_tower))


def renamed(tensors, *pairs):
    result = {}
    for name, values in tensors.items():
        for old, new in pairs:
            name = name.replace(old, new)
        result[name] = values
    return result


def tower_keys(config):
    keys = {"block_count": "depth", "embedding_length": "hidden_size", "attention.head_count": "num_heads"}
    keys |= {"patch_size": "patch_size", "spatial_merge_size": "spatial_merge_size"}
    return {f"vision.{key}": config[setting] for key, setting in keys.items()}


def write_mmproj(path, text_hidden=SHAPE.hidden):
    config, tensors = qwen_tower(text_hidden)
    names = [("model.visual.", "v."), ("blocks", "blk"), ("attn.qkv", "attn_qkv"), ("attn.proj", "attn_out")]
    names += [("mlp.linear_fc1", "ffn_up"), ("mlp.linear_fc2", "ffn_down"), ("norm1", "ln1"), ("norm2", "ln2")]
    names += [("v.merger.linear_fc1", "mm.0"), ("v.merger.linear_fc2", "mm.2"), ("merger.norm", "post_ln")]
    tensors = renamed(tensors, *names, ("patch_embed.proj", "patch_embd"), ("pos_embed", "position_embd"))
    kernels = tensors["v.patch_embd.weight"]
    tensors |= {"v.patch_embd.weight": kernels[:, :, 0].copy(), "v.patch_embd.weight.1": kernels[:, :, 1].copy()}
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    for key, value in tower_keys(config).items():
        writer.add_uint32(f"clip.{key}", value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_qwen_gguf(path, holds_tower=False):
    """With `holds_tower`, it imitates Ollama's files, which keep the tower under names of their own."""

    def edit(keys, tensors):
        keys["rope.dimension_sections"] = [3, 3, 2, 0]
        if not holds_tower:
            return
        config, tower = qwen_tower(SHAPE.hidden)
        keys |= tower_keys(config)
        names = [("model.visual.", "v."), ("blocks", "blk"), ("attn.proj", "attn_out"), ("embed.proj", "embed")]
        for name, values in renamed(tower, *names).items():
            if "attn.qkv" in name:
                parts = zip("qkv", np.split(values, 3), strict=True)
                tensors |= {name.replace("attn.qkv", f"attn_{letter}"): part for letter, part in parts}
            else:
                tensors[name] = values.reshape(-1, 2, 16, 16) if values.ndim == 5 else values

    tokenizer = partial(checkpoints.add_gguf_tokenizer, more_control=QWEN_TOKENS)
    return checkpoints.write_gguf(
        path, replace(SHAPE, template=QWEN_TEMPLATE), "F32", edit=edit, add_tokenizer=tokenizer
    )


def write_idefics(folder):
    """Tiles of 128 pixels and 16 tokens, three at most along a side."""
    hidden, ffn = 64, 96
    vision = {"hidden_size": hidden, "num_attention_heads": 1, "num_hidden_layers": 2, "intermediate_size": ffn}
    vision |= {"image_size": 128, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    block = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,), "mlp.fc1": (ffn, hidden), "mlp.fc2": (hidden, ffn)}
    modules = {f"encoder.layers.{i}.{name}": size for i in range(2) for name, size in block.items()}
    modules |= {"embeddings.patch_embedding": (hidden, 3, 16, 16), "post_layernorm": (hidden,)}
    shapes = with_biases(modules) | {"embeddings.position_embedding.weight": (64, hidden)}

    def add_tower(config, tensors):
        text = json.loads(json.dumps(config))
        config.clear()
        config |= {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"], "scale_factor": 2}
        config |= {"text_config": text | {"pad_token_id": 257}, "vision_config": vision, "pad_token_id": 257}
        config |= {"image_token_id": FIRST_ADDED, "tie_word_embeddings": False}
        for name in list(tensors):
            tensors[name.replace("model.", "model.text_model.")] = tensors.pop(name)
        tensors |= random_tower("model.vision_model.", shapes)
        tensors |= random_tower("model.connector.", {"modality_projection.proj.weight": (SHAPE.hidden, 4 * hidden)})

    shape = replace(SHAPE, family="llama", blocks=2, tied=False, template=IDEFICS_TEMPLATE)
    add_tokens(checkpoints.write_folder(folder, shape, edit=add_tower), IDEFICS_TOKENS)
    sizes = {"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 128}, "resample": 1}
    write_json(folder / "preprocessor_config.json", sizes | HALVES)
    return folder


def gemma_tower(text_hidden, large):
    """The large one has heads of 72 and standardises. The small one has heads of 64, and bounds on its products."""
    head, ffn, table = 72 if large else 64, 200, 256
    hidden = 2 * head
    config = {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": 2, "head_dim": head}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": table}
    config |= {"patch_size": 16, "pooling_kernel_size": 3, "standardize": large, "use_clipped_linears": not large}
    matrices = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    matrices |= {"mlp.gate_proj": (ffn, hidden), "mlp.up_proj": (ffn, hidden), "mlp.down_proj": (hidden, ffn)}
    block = {f"{name}.linear.weight": size for name, size in matrices.items()}
    block |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    for name in "input", "post_attention", "pre_feedforward", "post_feedforward":
        block[f"{name}_layernorm.weight"] = (hidden,)
    shapes = {f"encoder.layers.{i}.{name}": size for i in range(2) for name, size in block.items()}
    shapes["patch_embedder.input_proj.weight"] = (hidden, 3 * 16 * 16)
    shapes["patch_embedder.position_embedding_table"] = (2, table, hidden)
    tensors = random_tower(
        "model.vision_tower.", shapes | ({"std_bias": (hidden,), "std_scale": (hidden,)} if large else {})
    )
    rng = np.random.default_rng(5)
    for name in list(tensors):
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            tensors[name] /= 2  # scores are not scaled
        elif name.endswith("std_bias"):
            tensors[name] *= 32
        elif name.endswith("linear.weight") and not large:
            for end, sign in ("input_min", -1), ("input_max", 1), ("output_min", -1), ("output_max", 1):
                tensors[name.replace("linear.weight", end)] = np.array(sign * rng.integers(6, 16) / 8, np.float32)
    projection = {"embedding_projection.weight": (text_hidden, hidden)}
    return config, tensors | random_tower("model.embed_vision.", projection)


def write_gemma(folder, edit=None, large=True):
    """An image has up to 70 tokens, which is more than the window."""
    text = attention_families.GEMMA4 if large else attention_families.GEMMA4_SMALL
    vocabulary = FIRST_ADDED + len(GEMMA_TOKENS)  # llama.cpp's converter would drop spare rows
    text = text | {"vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary, "pad_token_id": 0}
    text |= {"use_bidirectional_attention": "vision" if large else None, "final_logit_softcapping": 30.0}

    def add_tower(config, tensors):
        vision, weights = gemma_tower(text["hidden_size"], large)
        whole = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "audio_config": None}
        whole |= {f"{name}_token_id": FIRST_ADDED + i for i, name in enumerate(["image", "boi", "eoi"])}
        whole |= {"text_config": dict(config), "vision_config": vision, "tie_word_embeddings": True}
        config.clear()
        config |= whole
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors |= weights
        if edit:
            edit(config, tensors)

    families.Model(text, attention_families.shapes_of(text), attention_families.adjust).write(folder, add_tower)
    checkpoints.write_tokenizer(folder, GEMMA_TEMPLATE)
    add_tokens(folder, GEMMA_TOKENS)
    settings = {"max_soft_tokens": 70, "do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    write_json(folder / "preprocessor_config.json", settings)
    return folder


MODELS = {
    "qwen3.5": write_qwen,
    "idefics3": write_idefics,
    "gemma4": write_gemma,
    "gemma4-small": partial(write_gemma, large=False),
}

# A content is a list of texts and files.
CONVERSATIONS = {
    "one": [("user", [pictures.png(400, 200), "What is in this picture?"])],
    "several": [
        ("user", ["Compare ", pictures.png(90, 300, 1), " with", pictures.png(333, 277, 2)]),
        ("assistant", ["They differ."]),
        ("user", [pictures.png(20, 20, 3), "And text goes on after this one, for more than a page. " * 2]),
    ],
}
STEPS, TOP = 6, 10


TOLERANCE = 0.01  # of a log-probability; keys and values are float16


def distance(server, model, name):
    """From transformers' log-probabilities."""
    golden = np.load(Path(__file__).parent.parent / "golden/images.npz")
    length, tops = observe(server, CONVERSATIONS[name])
    assert length == golden[f"{model}/{name}/length"]
    return abs(tops - golden[f"{model}/{name}"]).max()


def chat_messages(conversation):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": pictures.data_url(item)}}

    return [{"role": role, "content": [part(item) for item in content]} for role, content in conversation]


def observe(server, conversation, steps=STEPS):
    """The prompt's length, and the highest log-probabilities at each step of the greedy reply."""
    reply = server.chat(chat_messages(conversation), max_tokens=steps, ignore_eos=True, logprobs=True, top_logprobs=TOP)
    tops = [[top["logprob"] for top in token["top_logprobs"]] for token in reply["choices"][0]["logprobs"]["content"]]
    return reply["usage"]["prompt_tokens"], np.array(tops)
