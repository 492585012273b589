#!/usr/bin/env python3
"""Compare the bytes a second that decoding reads from a GGUF file, and from MLX, NVFP4 and FP8 folders.

The GGUF file must have Qwen3.5-4B's shape, whose head is tied, so that a token reads the whole file. The folders are
written here with that shape and random weights. Other options go to `roton bench`.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

HIDDEN, BLOCKS, FFN, VOCABULARY, VALUE_HEADS, KEYS, VALUES = 2560, 32, 9216, 248320, 32, 2048, 4096
CONFIG = {
    "model_type": "qwen3_5_text",
    "hidden_size": HIDDEN,
    "num_hidden_layers": BLOCKS,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "F16": 2, "U32": 4, "F32": 4}
NOISE = np.random.default_rng(0).bytes(1_000_003)

Shape = tuple[int, ...]
Tensor = tuple[str, str, Shape, bytes]  # its data repeats the bytes
Encoder = Callable[[str, int, int], list[Tensor]]


def floats(name: str, shape: Shape, value: float, dtype: str = "F32") -> Tensor:
    return name, dtype, shape, np.full(4096, value, np.float32 if dtype == "F32" else np.float16).tobytes()


def as_mlx(name: str, rows: int, columns: int) -> list[Tensor]:
    groups = (rows, columns // 64)
    scales, biases = floats(f"{name}.scales", groups, 0.004, "F16"), floats(f"{name}.biases", groups, -0.03, "F16")
    return [(f"{name}.weight", "U32", (rows, columns // 8), NOISE), scales, biases]


def as_nvfp4(name: str, rows: int, columns: int) -> list[Tensor]:
    scales = (f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16), b"\x38" * 4096)
    return [(f"{name}.weight", "U8", (rows, columns // 2), NOISE), scales, floats(f"{name}.weight_scale_2", (), 0.007)]


def as_fp8(name: str, rows: int, columns: int) -> list[Tensor]:
    scales = floats(f"{name}.weight_scale_inv", (math.ceil(rows / 128), columns // 128), 0.0002)
    return [(f"{name}.weight", "F8_E4M3", (rows, columns), NOISE), scales]


def mixer(scope: str, attends: bool, matrix: Encoder) -> Iterator[Tensor]:
    if attends:
        for name, rows in ("q", 2 * VALUES), ("k", 1024), ("v", 1024):
            yield from matrix(f"{scope}.self_attn.{name}_proj", rows, HIDDEN)
        yield from matrix(f"{scope}.self_attn.o_proj", HIDDEN, VALUES)
        yield from (floats(f"{scope}.self_attn.{name}_norm.weight", (256,), 0) for name in "qk")
        return
    scope += ".linear_attn"
    for name, rows in ("qkv", 2 * KEYS + VALUES), ("z", VALUES), ("a", VALUE_HEADS), ("b", VALUE_HEADS):
        yield from matrix(f"{scope}.in_proj_{name}", rows, HIDDEN)
    yield from matrix(f"{scope}.out_proj", HIDDEN, VALUES)
    yield floats(f"{scope}.conv1d.weight", (2 * KEYS + VALUES, 1, 4), 0.2)
    yield floats(f"{scope}.norm.weight", (128,), 1)
    yield from (floats(f"{scope}.{name}", (VALUE_HEADS,), -1) for name in ("A_log", "dt_bias"))


def tensors(matrix: Encoder) -> Iterator[Tensor]:
    yield from matrix("model.embed_tokens", VOCABULARY, HIDDEN)
    yield floats("model.norm.weight", (HIDDEN,), 0)
    for block in range(BLOCKS):
        scope = f"model.layers.{block}"
        yield from (floats(f"{scope}.{name}_layernorm.weight", (HIDDEN,), 0) for name in ("input", "post_attention"))
        yield from mixer(scope, block % 4 == 3, matrix)
        for name, rows, columns in ("gate", FFN, HIDDEN), ("up", FFN, HIDDEN), ("down", HIDDEN, FFN):
            yield from matrix(f"{scope}.mlp.{name}_proj", rows, columns)


def write_folder(folder: Path, matrix: Encoder) -> Path:
    """Returns the weights' file."""
    header, offset = {}, 0
    for name, dtype, shape, _ in tensors(matrix):
        size = math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset := offset + size)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, dtype, shape, pattern in tensors(matrix):
            left = math.prod(shape) * ITEM_BYTES[dtype]
            while left:
                left -= file.write(pattern[:left])
    return Path(file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roton", type=Path)
    parser.add_argument("gguf", type=Path, help="as `random_gguf.py 4b` writes")
    parser.add_argument("--backends", default="cpu", help="separated by commas")
    args, options = parser.parse_known_args()
    first: dict[str, float] = {}

    def measure(name: str, model: Path, weights: Path) -> None:
        for backend in args.backends.split(","):
            command = [args.roton, "bench", model, "--backend", backend, "--json", "--prompt", "0", "--repeat", "3"]
            rate = json.loads(subprocess.check_output([*command, *options]))["decode_tps"]
            speed = rate * weights.stat().st_size / 1e9
            share = speed / first.setdefault(backend, speed)
            print(f"| {name} | {backend} | {rate:.1f} tokens/s | {speed:.1f} GB/s | {share:.0%} |", flush=True)

    measure("Q4_K_M", args.gguf, args.gguf)
    for name, matrix in ("MLX, 4 bits", as_mlx), ("NVFP4", as_nvfp4), ("FP8", as_fp8):
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), write_folder(Path(folder), matrix))


if __name__ == "__main__":
    main()
