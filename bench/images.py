#!/usr/bin/env python3
"""Time a screenshot's first token, and the next turn's, in Roton and in llama.cpp's server.

MODEL is a Qwen3.5 from random_gguf.py with --text, so that it has the image tokens. Its tower gets a published shape
and random weights. Each round shows a new screenshot, and each figure is the best of the rounds.
"""

import argparse
import base64
import io
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from PIL import Image
from serving import Client, serving

TOWERS = {"small": (12, 768, 12, 3072), "large": (27, 1152, 16, 4304)}  # blocks, width, heads, feed-forward width
PATCH, TABLE_SIDE = 16, 48


def tower_shapes(name: str, text_width: int) -> dict[str, tuple[int, ...]]:
    blocks, width, _, ffn = TOWERS[name]
    block = {"ln1": (width,), "attn_qkv": (3 * width, width), "attn_out": (width, width), "ln2": (width,)}
    block |= {"ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    modules = {f"v.blk.{i}.{part}": shape for i in range(blocks) for part, shape in block.items()}
    modules |= {"v.patch_embd": (width, 3, PATCH, PATCH), "v.post_ln": (width,)}
    modules |= {"mm.0": (4 * width, 4 * width), "mm.2": (text_width, 4 * width)}
    shapes = {f"{module}.weight": shape for module, shape in modules.items()}
    shapes |= {f"{module}.bias": shape[:1] for module, shape in modules.items()}
    return shapes | {"v.patch_embd.weight.1": modules["v.patch_embd"], "v.position_embd.weight": (TABLE_SIDE**2, width)}


def write_tower(path: Path, name: str, text_width: int, kind: gguf.GGMLQuantizationType) -> None:
    blocks, width, heads, ffn = TOWERS[name]
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    sizes = {"block_count": blocks, "embedding_length": width, "attention.head_count": heads, "patch_size": PATCH}
    sizes |= {"feed_forward_length": ffn, "projection_dim": text_width, "image_size": PATCH * TABLE_SIDE}
    for key, size in (sizes | {"spatial_merge_size": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{key}", True)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    for tensor, shape in tower_shapes(name, text_width).items():
        values = rng.standard_normal(shape, np.float32) * 0.02 + ("ln" in tensor and tensor.endswith("weight"))
        own = kind if len(shape) == 2 and "embd" not in tensor else gguf.GGMLQuantizationType.F32
        if shape[-1] % gguf.GGML_QUANT_SIZES[own][0]:  # as llama.cpp's converter does
            own = gguf.GGMLQuantizationType.F16
        writer.add_tensor(tensor, gguf.quants.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def screenshot(width: int, height: int, seed: int) -> str:
    """Flat panels with rows of marks, which compress about as a screen of text does."""
    rng = np.random.default_rng(seed)
    panels = rng.integers(0, 256, (height // 300 + 1, width // 400 + 1, 3), np.uint8).repeat(300, 0).repeat(400, 1)
    marks = (rng.random((height, width, 1)) < 0.2) & (np.arange(height) % 20 < 10)[:, None, None]
    file = io.BytesIO()
    Image.fromarray(panels[:height, :width] * ~marks).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def timed(client: Client, messages: list[dict[str, Any]]) -> tuple[float, int]:
    body = json.dumps(
        {"messages": messages, "max_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}
    ).encode()
    start = time.perf_counter()
    tokens = client.post("/v1/chat/completions", body)["usage"]["prompt_tokens"]
    return time.perf_counter() - start, tokens


def two_turns(client: Client, subject: dict[str, Any]) -> tuple[tuple[float, int], float]:
    """The first turn's seconds and tokens, and the next turn's seconds."""
    question = {"type": "text", "text": "What is wrong on this screen?"}
    messages: list[dict[str, Any]] = [{"role": "user", "content": [subject, question]}]
    first = timed(client, messages)
    messages += [{"role": "assistant", "content": "A button."}, {"role": "user", "content": "Which?"}]
    return first, timed(client, messages)[0]


def measure(name: str, command: list[object], args: argparse.Namespace) -> None:
    """A text of as many tokens shows how much of the next turn's time is the screenshot's."""
    firsts, nexts, controls = [], [], []
    with serving(command) as client:
        for seed in range(args.rounds):
            image = {"type": "image_url", "image_url": {"url": screenshot(args.width, args.height, seed)}}
            first, later = two_turns(client, image)
            firsts.append(first)
            nexts.append(later)
            controls.append(two_turns(client, {"type": "text", "text": str(seed) + " screen" * first[1]})[1])
    (seconds, tokens), later, control = min(firsts), min(nexts), min(controls)
    print(
        f"| {name} | {tokens} | {seconds:.3f} | {later:.4f} | {control:.4f} | {(later - control) / seconds:.1%} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tower", choices=TOWERS, default="large")
    parser.add_argument("--type", choices=["BF16", "F16", "Q8_0"], default="F16", help="of the tower's matrices")
    parser.add_argument("--roton", type=Path, default="build/roton")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    fields = gguf.GGUFReader(args.model).fields
    text_width = fields[f"{fields['general.architecture'].contents()}.embedding_length"].contents()
    with tempfile.TemporaryDirectory() as folder:
        tower = Path(folder) / "tower.gguf"
        write_tower(tower, args.tower, text_width, gguf.GGMLQuantizationType[args.type])
        print("| Engine | Prompt tokens | First token, s | Next turn, s | After text, s | The difference's share |")
        print("|---|---|---|---|---|---|")
        shared = ["--mmproj", tower, "--threads", args.threads]
        measure("Roton", [args.roton, "serve", args.model, *shared, "--context", 8192, "--cache-disk", 0], args)
        if args.llama_server:
            options = ["-c", 8192, "-np", 1, "-fa", "on", "-ub", 2048, "-b", 2048]
            measure("llama.cpp", [args.llama_server, "-m", args.model, *shared, *options], args)


if __name__ == "__main__":
    main()
