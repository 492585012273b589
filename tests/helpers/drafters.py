"""Random DFlash drafters for the generated checkpoints, and what Roton drafts with them."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
from helpers import checkpoints

FIRST = {"block_size": 16, "mask_token_id": 270, "target_layer_ids": [0, 2]}
SECOND = FIRST | {
    "block_size": 8,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 32,
    "selector_top_k": 16,
}


def _shapes(shape, own):
    hidden = shape.hidden
    shapes = {name.removeprefix("model."): size for name, size in checkpoints.tensor_shapes(shape).items()}
    del shapes["embed_tokens.weight"]
    shapes |= {"fc.weight": (hidden, len(own["target_layer_ids"]) * hidden), "hidden_norm.weight": (hidden,)}
    if "selector_rank" not in own:
        return shapes
    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    for conv in (f"layers.{block}.{part}_conv" for block in range(shape.blocks) for part in ("attention", "mlp")):
        shapes[f"{conv}.base_kernel"] = (2, taps, hidden)
        shapes[f"{conv}.kernel_projection.weight"] = (2 * taps * hidden // own["conv_group_size"], hidden)
    books = {f"candidate_selector.{name}_codebook": (shape.vocabulary, rank) for name in ("predecessor", "successor")}
    return shapes | books | {"candidate_selector.hidden_projection.weight": (rank, hidden)}


def write_drafter(folder, own=FIRST, shape=None, **settings):
    """`own` is its dflash_config. It has one sliding layer and one full one."""
    shape = shape or replace(checkpoints.QWEN3, heads=6, kv_heads=3)
    config = checkpoints.config_of(shape) | {
        "architectures": ["DFlash2DraftModel" if "selector_rank" in own else "DFlashDraftModel"],
        "dflash_config": own,
        "num_target_layers": checkpoints.QWEN35.blocks,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 40,
    }
    rng = np.random.default_rng(2)
    tensors = {name: checkpoints.random_tensor(rng, "qwen3", name, size) for name, size in _shapes(shape, own).items()}
    for name, values in tensors.items():  # by powers of two, until each part matters
        values *= (
            8 if "base_kernel" in name else 4 if "codebook" in name else 0.25 if "kernel_projection" in name else 1
        )
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    checkpoints.write_safetensors(folder / "model.safetensors", tensors)
    return folder


def run_drafter(build, model, drafter, prompt, reply_tokens, backend=None):
    """Returns the reply, the blocks and the logits of all their rows."""
    path = drafter.parent / "logits"
    backend = backend or os.environ.get("ROTON_TEST_BACKEND", "cpu")
    command = [build / "tests/dump_drafts", model, drafter, backend, str(reply_tokens), path]
    done = subprocess.run(command, input=np.asarray(prompt, np.int32).tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    *blocks, reply = map(json.loads, done.stdout.splitlines())
    return reply, blocks, np.fromfile(path, np.float32).reshape(sum(len(block["drafts"]) for block in blocks), -1)
