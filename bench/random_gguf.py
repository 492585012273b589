#!/usr/bin/env python3
"""Writes a GGUF file with a published model's shape and random weights, for timing engines side by side.

The tensor types follow the usual Q4_K_M mix: Q4_K, with Q6_K for the output head and half of the down projections.
gpt-oss has its published MXFP4 experts, and Q8_0 elsewhere.
Unless --text is given, one byte of text is one token and the chat template is bare. The replies are noise, so the file
measures speed and memory, never quality. The same options always give the same file, and only Python is needed.
"""

import argparse
import array
import gzip
import json
import math
import random
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple


class Shape(NamedTuple):
    hidden: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    experts: int = 0
    tied: bool = False


class Tensor(NamedTuple):
    name: str
    dimensions: tuple[int, ...]  # in GGUF's order, columns first
    kind: int
    fill: float | None = None  # None is random


class Text(NamedTuple):
    tokens: list[str]
    types: list[int]
    merges: list[str]
    template: str


Value = str | float | int | list[str] | list[int] | tuple[int, ...]  # a tuple's integers have 64 bits


class Model(NamedTuple):
    architecture: str
    keys: dict[str, Value]  # less the architecture's name
    table: list[Tensor]


SHAPES = {
    "0.8b": Shape(1024, 24, 3584, 8, 2, 16, tied=True),
    "4b": Shape(2560, 32, 9216, 16, 4, 32, tied=True),
    "9b": Shape(4096, 32, 12288, 16, 4, 32),
    "27b": Shape(5120, 64, 17408, 24, 4, 48),
    "35b-a3b": Shape(2048, 40, 512, 16, 2, 32, experts=256),
}
VOCABULARY, HEAD_SIZE, STATE_SIZE, KEY_HEADS, CONV_TAPS = 248320, 256, 128, 16, 4
STREAMS, STREAM_RANK = 4, 320

# GGUF's numbers for the types of tensors, tokens and values.
F32, Q5_0, Q8_0, Q4_K, Q6_K, BF16, MXFP4 = 0, 6, 8, 12, 14, 30, 39
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
UINT32, INT32, FLOAT32, STRING, ARRAY, UINT64 = 4, 5, 6, 8, 9, 10

# For --type: GGUF's number, the bytes of a block, its columns, and where its scale lies.
SMALL_TYPES = {
    "Q2_K": (10, 84, 256, 80),
    "Q3_K": (11, 110, 256, 108),
    "IQ2_XXS": (16, 66, 256, 0),
    "IQ2_XS": (17, 74, 256, 0),
    "IQ3_XXS": (18, 98, 256, 0),
    "IQ1_S": (19, 50, 256, 0),
    "IQ3_S": (21, 110, 256, 0),
    "IQ2_S": (22, 82, 256, 0),
    "Q2_0": (42, 18, 64, 0),
}
BLOCK_BYTES = {Q4_K: 144, Q6_K: 210, F32: 128, Q5_0: 176, Q8_0: 272, BF16: 512, MXFP4: 136}  # of 256 weights
BLOCK_BYTES |= {kind: size * 256 // columns for kind, size, columns, _ in SMALL_TYPES.values()}
ALIGNMENT = 32
POOL_BLOCKS = 30011  # weights repeat after so many blocks; it is prime, so that rows differ
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def attention_tensors(shape: Shape) -> list[Tensor]:
    width, kv_width = shape.heads * HEAD_SIZE, shape.kv_heads * HEAD_SIZE
    return [
        Tensor("attn_q.weight", (shape.hidden, 2 * width), Q4_K),
        Tensor("attn_k.weight", (shape.hidden, kv_width), Q4_K),
        Tensor("attn_v.weight", (shape.hidden, kv_width), Q4_K),
        Tensor("attn_output.weight", (width, shape.hidden), Q4_K),
        Tensor("attn_q_norm.weight", (HEAD_SIZE,), F32, 1.0),
        Tensor("attn_k_norm.weight", (HEAD_SIZE,), F32, 1.0),
    ]


def delta_net_tensors(shape: Shape) -> list[Tensor]:
    width = shape.value_heads * STATE_SIZE
    channels = 2 * KEY_HEADS * STATE_SIZE + width
    return [
        Tensor("attn_qkv.weight", (shape.hidden, channels), Q4_K),
        Tensor("attn_gate.weight", (shape.hidden, width), Q4_K),
        Tensor("ssm_conv1d.weight", (CONV_TAPS, channels), F32),
        Tensor("ssm_dt.bias", (shape.value_heads,), F32, -2.0),
        Tensor("ssm_a", (shape.value_heads,), F32, -0.5),
        Tensor("ssm_beta.weight", (shape.hidden, shape.value_heads), Q4_K),
        Tensor("ssm_alpha.weight", (shape.hidden, shape.value_heads), Q4_K),
        Tensor("ssm_norm.weight", (STATE_SIZE,), F32, 1.0),
        Tensor("ssm_out.weight", (width, shape.hidden), Q4_K),
    ]


def ffn_tensors(shape: Shape, down_kind: int) -> list[Tensor]:
    def network(suffix: str, *count: int) -> list[Tensor]:
        return [
            Tensor(f"ffn_gate{suffix}.weight", (shape.hidden, shape.ffn, *count), Q4_K),
            Tensor(f"ffn_up{suffix}.weight", (shape.hidden, shape.ffn, *count), Q4_K),
            Tensor(f"ffn_down{suffix}.weight", (shape.ffn, shape.hidden, *count), down_kind),
        ]

    if not shape.experts:
        return network("")
    return [
        *network("_shexp"),
        Tensor("ffn_gate_inp.weight", (shape.hidden, shape.experts), F32),
        Tensor("ffn_gate_inp_shexp.weight", (shape.hidden,), F32),
        *network("_exps", shape.experts),
    ]


def tensors(shape: Shape, mtp: bool) -> Iterator[Tensor]:
    def norms(*names: str) -> list[Tensor]:
        return vectors(shape.hidden, 1.0, *(f"{name}.weight" for name in names))

    yield Tensor("token_embd.weight", (shape.hidden, VOCABULARY), Q6_K if shape.tied else Q4_K)
    yield from norms("output_norm")
    if not shape.tied:
        yield Tensor("output.weight", (shape.hidden, VOCABULARY), Q6_K)
    for i in range(shape.layers + mtp):
        block = norms("attn_norm", "post_attention_norm")
        if i == shape.layers:
            block.append(Tensor("nextn.eh_proj.weight", (2 * shape.hidden, shape.hidden), Q4_K))
            block += norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        block += attention_tensors(shape) if i % 4 == 3 or i == shape.layers else delta_net_tensors(shape)
        block += ffn_tensors(shape, Q6_K if i % 2 else Q4_K)
        yield from in_block(i, block)


def vectors(size: int, fill: float | None, *names: str) -> list[Tensor]:
    return [Tensor(name if "." in name else f"{name}.weight", (size,), F32, fill) for name in names]


def in_block(index: int, block: list[Tensor]) -> list[Tensor]:
    return [tensor._replace(name=f"blk.{index}.{tensor.name}") for tensor in block]


def gemma4_26b(layers: int = 30) -> Model:
    hidden, heads, ffn, experts, expert_ffn = 2816, 16, 2112, 128, 704
    slides = [i % 6 < 5 for i in range(layers)]
    table = [Tensor("token_embd.weight", (hidden, 262144), Q6_K), *vectors(hidden, 1.0, "output_norm")]
    table += vectors(256, 1.0, "rope_freqs")
    for i, sliding in enumerate(slides):
        size, kv_heads = (256, 8) if sliding else (512, 2)
        down_kind = Q8_0 if i % 2 else Q5_0  # Q6_K and Q4_K need rows of a multiple of 256
        block = [Tensor(f"attn_{part}.weight", (hidden, kv_heads * size), Q4_K) for part in "kv"[: 1 + sliding]]
        block += [
            Tensor("attn_q.weight", (hidden, heads * size), Q4_K),
            Tensor("attn_output.weight", (heads * size, hidden), Q4_K),
            Tensor("ffn_gate.weight", (hidden, ffn), Q4_K),
            Tensor("ffn_up.weight", (hidden, ffn), Q4_K),
            Tensor("ffn_down.weight", (ffn, hidden), down_kind),
            Tensor("ffn_gate_inp.weight", (hidden, experts), F32),
            Tensor("ffn_gate_up_exps.weight", (hidden, 2 * expert_ffn, experts), Q4_K),
            Tensor("ffn_down_exps.weight", (expert_ffn, hidden, experts), down_kind),
            *vectors(size, 0.25, "attn_q_norm", "attn_k_norm"),
            *vectors(
                hidden, 1.0, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "ffn_gate_inp.scale"
            ),
            *vectors(hidden, 1.0, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"),
            *vectors(experts, 1.0, "ffn_down_exps.scale"),
            *vectors(1, 1.0, "layer_output_scale"),
        ]
        table += in_block(i, block)
    keys: dict[str, Value] = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": hidden,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": [8 if sliding else 2 for sliding in slides],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [int(sliding) for sliding in slides],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": expert_ffn,
        "final_logit_softcapping": 30.0,
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys |= {key: 512, f"{key}_swa": 256}
    return Model("gemma4", keys, table)


def gpt_oss_20b(layers: int = 24) -> Model:
    hidden, heads, kv_heads, size, experts = 2880, 64, 8, 64, 32
    table = [Tensor(f"{name}.weight", (hidden, 201088), Q8_0) for name in ("token_embd", "output")]
    table += vectors(hidden, 1.0, "output_norm")
    block = [
        Tensor("attn_q.weight", (hidden, heads * size), Q8_0),
        *(Tensor(f"attn_{part}.weight", (hidden, kv_heads * size), Q8_0) for part in "kv"),
        Tensor("attn_output.weight", (heads * size, hidden), Q8_0),
        Tensor("ffn_gate_inp.weight", (hidden, experts), F32),
        *(Tensor(f"ffn_{part}_exps.weight", (hidden, hidden, experts), MXFP4) for part in ("gate", "up", "down")),
    ]
    block += [Tensor(tensor.name.replace("weight", "bias"), tensor.dimensions[1:], F32) for tensor in block]
    block += vectors(hidden, 1.0, "attn_norm", "post_attention_norm") + vectors(heads, None, "attn_sinks")
    keys: dict[str, Value] = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": hidden,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": hidden,
    }
    return Model("gpt-oss", keys, table + [tensor for i in range(layers) for tensor in in_block(i, block)])


def stream_gates(prefix: str, hidden: int, injects: bool = True) -> list[Tensor]:
    width = STREAMS * hidden
    return [
        *vectors(width, 1.0, f"{prefix}_norm"),
        Tensor(f"{prefix}_down{'_inject' * injects}.weight", (width, STREAM_RANK + STREAMS * injects), Q4_K),
        Tensor(f"{prefix}_up.weight", (STREAM_RANK, width), Q5_0),
    ]


def flash_next(layers: int = 48) -> Model:
    """Each of the n-gram table's heads has an eightieth of its 20 million rows."""
    shape = Shape(2560, layers, 640, 24, 2, 48, experts=512)
    hidden, width, index_heads, index_size = shape.hidden, STREAMS * shape.hidden, 4, 128
    ngram_block, ngram_heads, head_rows = min(1, layers - 1), 16, 250007
    table = [
        Tensor("token_embd.weight", (hidden, VOCABULARY), Q4_K),
        Tensor("output.weight", (hidden, VOCABULARY), Q6_K),
        Tensor("per_layer_token_embd.weight", (hidden // ngram_heads, ngram_heads * head_rows), Q5_0),
        *stream_gates("output_hc", hidden, injects=False),
    ]
    indexer = [
        Tensor("indexer.q_proj.weight", (hidden, index_heads * index_size), Q4_K),
        Tensor("indexer.k_proj.weight", (hidden, index_size), Q4_K),
        *vectors(index_size, 1.0, "indexer.q_norm.weight", "indexer.k_norm.weight"),
    ]
    ngrams = [
        Tensor("ple_key.weight", (hidden, width), Q4_K),
        Tensor("ple_value.weight", (hidden, hidden), Q4_K),
        Tensor("ple_conv1d.weight", (CONV_TAPS, width), F32),
        *vectors(width, 1.0, "ple_norm_key", "ple_norm_query", "ple_norm_conv"),
    ]
    for i in range(layers):
        block = stream_gates("hc_attn", hidden) + stream_gates("hc_ffn", hidden) + ngrams * (i == ngram_block)
        block += attention_tensors(shape) + indexer if i % 4 == 3 else delta_net_tensors(shape)
        table += in_block(i, block + ffn_tensors(shape, Q8_0 if i % 2 else Q5_0))
    keys: dict[str, Value] = qwen35(shape, mtp=False).keys | {
        "expert_used_count": 10,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": index_heads,
        "attention.indexer.key_length": index_size,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (i % 4 == 3) for i in range(layers)],
        "embedding_length_per_layer_input": hidden // ngram_heads,
        "ple.layers": [ngram_block],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": ngram_heads // 2,
        "ple.conv_kernel": CONV_TAPS,
        "ple.eos_token_id": 257,
        "ple.layer_multipliers": (23703573157769, 20109073645365, 8052911324071),
        "ple.head_offsets": tuple(range(0, ngram_heads * head_rows, head_rows)),
        "ple.head_vocab_sizes": tuple(range(head_rows, head_rows - 2 * ngram_heads, -2)),
    }
    return Model("qwen4exp", keys, table)


OTHER_FAMILIES = {"flash-next": flash_next, "gemma4-26b-a4b": gemma4_26b, "gpt-oss-20b": gpt_oss_20b}


def byte_text(vocabulary: int) -> Text:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    tokens = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    tokens += ["~~", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    types = [NORMAL] * 257 + [CONTROL] * 3
    tokens += [f"\u0120w{i}" for i in range(len(tokens), vocabulary)]
    return Text(tokens, types + [NORMAL] * (vocabulary - len(types)), ["~ ~"], TEMPLATE)


def real_text(folder: Path) -> Text:
    plain, packed = folder / "tokenizer.json", folder / "tokenizer.json.gz"
    source = json.loads(gzip.decompress(packed.read_bytes()) if packed.exists() else plain.read_bytes())
    vocabulary, added = source["model"]["vocab"], source["added_tokens"]
    tokens = [*sorted(vocabulary, key=vocabulary.get), *(token["content"] for token in added)]
    types = [NORMAL] * len(vocabulary) + [CONTROL if token["special"] else USER_DEFINED for token in added]
    tokens += [f"[PAD{i}]" for i in range(len(tokens), VOCABULARY)]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in source["model"]["merges"]]
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    return Text(tokens, types + [UNUSED] * (VOCABULARY - len(types)), merges, template)


def qwen35(shape: Shape, mtp: bool) -> Model:
    model: dict[str, Value] = {
        "block_count": shape.layers + mtp,
        "context_length": 262144,
        "embedding_length": shape.hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "full_attention_interval": 4,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": CONV_TAPS,
        "ssm.state_size": STATE_SIZE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * STATE_SIZE,
    }
    if shape.experts:
        model |= {
            "expert_count": shape.experts,
            "expert_used_count": 8,
            "expert_feed_forward_length": shape.ffn,
            "expert_shared_feed_forward_length": shape.ffn,
        }
    else:
        model["feed_forward_length"] = shape.ffn
    if mtp:
        model["nextn_predict_layers"] = 1
    return Model("qwen35moe" if shape.experts else "qwen35", model, list(tensors(shape, mtp)))


def metadata(model: Model, text: Text) -> dict[str, Value]:
    return {
        "general.architecture": model.architecture,
        "general.name": "random weights",
        "general.file_type": 15,  # Q4_K_M
        **{f"{model.architecture}.{key}": value for key, value in model.keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": text.tokens,
        "tokenizer.ggml.token_type": text.types,
        "tokenizer.ggml.merges": text.merges,
        "tokenizer.ggml.eos_token_id": text.tokens.index("<|im_end|>"),
        "tokenizer.ggml.padding_token_id": text.tokens.index("<|endoftext|>"),
        "tokenizer.chat_template": text.template,
    }


def encode(value: Value) -> tuple[int, bytes]:
    """Returns its GGUF type too."""
    if isinstance(value, str):
        return STRING, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, float):
        return FLOAT32, struct.pack("<f", value)
    if isinstance(value, int):
        return UINT32, struct.pack("<I", value)
    if isinstance(value, tuple):
        return ARRAY, struct.pack(f"<IQ{len(value)}Q", UINT64, len(value), *value)
    item_type = STRING if isinstance(value[0], str) else INT32
    return ARRAY, struct.pack("<IQ", item_type, len(value)) + b"".join(encode(item)[1] for item in value)


def byte_size(tensor: Tensor) -> int:
    count = math.prod(tensor.dimensions)
    return count * 4 if tensor.kind == F32 else count // 256 * BLOCK_BYTES[tensor.kind]


def write_header(out: BinaryIO, table: list[Tensor], keys: dict[str, Value]) -> None:
    out.write(b"GGUF" + struct.pack("<IQQ", 3, len(table), len(keys)))
    for key, value in keys.items():
        kind, data = encode(value)
        out.write(encode(key)[1] + struct.pack("<I", kind) + data)
    offset = 0
    for tensor in table:
        rank = len(tensor.dimensions)
        out.write(encode(tensor.name)[1] + struct.pack(f"<I{rank}QIQ", rank, *tensor.dimensions, tensor.kind, offset))
        offset += byte_size(tensor) + -byte_size(tensor) % ALIGNMENT


def q4_k_block(rng: random.Random) -> bytes:
    """All sub-scales and sub-mins are 15, so that the weights are centred, with a deviation of 0.02."""
    scale = 0.02 / (15 * 4.6)
    return struct.pack("<ee", scale, 7.5 * scale) + bytes([15] * 8 + [255] * 4) + rng.randbytes(128)


def q6_k_block(rng: random.Random) -> bytes:
    """Sub-scales are 8 or -8, for the same deviation."""
    sub_scales = bytes(rng.choice((8, 248)) for _ in range(16))
    return rng.randbytes(192) + sub_scales + struct.pack("<e", 0.02 / (8 * 18.5))


def small_blocks(rng: random.Random, size: int, columns: int, scale_at: int) -> bytes:
    """Random codes under a scale that keeps weights below 0.2. The block ends in its scales, or starts with one."""
    blocks = bytearray(rng.randbytes(POOL_BLOCKS * size * 256 // columns))
    scales = struct.pack("<ee", 0.001, 0.0015)[: size - scale_at if scale_at else 2]
    for start in range(scale_at, len(blocks), size):
        blocks[start : start + len(scales)] = scales
    return bytes(blocks)


def blocks_of_32(rng: random.Random, kind: int) -> bytes:
    """Their scales give about the same deviation."""
    scale = {Q5_0: struct.pack("<e", 0.02 / 9.2), Q8_0: struct.pack("<e", 0.02 / 74), MXFP4: bytes([120])}[kind]
    return b"".join(scale + rng.randbytes(BLOCK_BYTES[kind] // 8 - len(scale)) for _ in range(8 * POOL_BLOCKS))


def write_weights(out: BinaryIO, table: list[Tensor]) -> None:
    rng = random.Random(1)
    pools = {
        Q4_K: b"".join(q4_k_block(rng) for _ in range(POOL_BLOCKS)),
        Q6_K: b"".join(q6_k_block(rng) for _ in range(POOL_BLOCKS)),
        F32: array.array("f", (rng.gauss(0, 0.05) for _ in range(POOL_BLOCKS * 32))).tobytes(),
    }
    used = {tensor.kind for tensor in table}
    pools |= {kind: small_blocks(rng, *block) for kind, *block in SMALL_TYPES.values() if kind in used}
    pools |= {kind: blocks_of_32(rng, kind) for kind in (Q5_0, Q8_0, MXFP4) if kind in used}
    if BF16 in used:  # the upper halves of the floats, repeated to fill the pool
        pools[BF16] = array.array("H", pools[F32])[1::2].tobytes() * 8
    for tensor in table:
        out.write(bytes(-out.tell() % ALIGNMENT))
        left = byte_size(tensor)
        if tensor.fill is not None:
            out.write(struct.pack("<f", tensor.fill) * (left // 4))
            continue
        pool, start = memoryview(pools[tensor.kind]), rng.randrange(POOL_BLOCKS) * BLOCK_BYTES[tensor.kind]
        while left:
            left -= out.write(pool[start : start + left])
            start = 0
    out.write(bytes(-out.tell() % ALIGNMENT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, *OTHER_FAMILIES])
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--mtp", action="store_true", help="add an MTP head")
    parser.add_argument(
        "--text", type=Path, metavar="FOLDER", help="a Qwen3.5 model's tokenizer.json (or .gz) and chat_template.jinja"
    )
    types = {"BF16": BF16} | {name: kind for name, (kind, *_) in SMALL_TYPES.items()}
    parser.add_argument("--type", choices=types, help="of every quantised matrix, in place of the Q4_K_M mix")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    if args.shape in SHAPES:
        shape = SHAPES[args.shape]
        model = qwen35(shape._replace(layers=args.layers or shape.layers), args.mtp)
    elif args.mtp or args.text or args.type:
        parser.error("--mtp, --text and --type are for Qwen3.5's shapes")
    else:
        model = OTHER_FAMILIES[args.shape](args.layers) if args.layers else OTHER_FAMILIES[args.shape]()
    table = model.table
    if args.type:
        table = [tensor if tensor.kind == F32 else tensor._replace(kind=types[args.type]) for tensor in table]
    keys = metadata(model, real_text(args.text) if args.text else byte_text(table[0].dimensions[1]))
    with args.out.open("wb") as out:
        write_header(out, table, keys)
        write_weights(out, table)


if __name__ == "__main__":
    main()
