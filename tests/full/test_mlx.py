"""Folders that mlx-lm wrote: Roton's weights equal MLX's dequantised ones, and its logits agree with MLX's."""

import subprocess

import numpy as np
import pytest
from helpers import transformers_oracle as oracle
from helpers.checkpoints import LLAMA, QWEN3, QWEN35, config_of, with_vision, write_folder
from helpers.generated import NEMOTRON_H_MOE, QWEN35_MOE
from helpers.logits import assert_exact, mean_kl, run_roton
from helpers.server import Server

mx = pytest.importorskip("mlx.core", reason="MLX has no build for this platform")
mlx_lm = pytest.importorskip("mlx_lm")

TOKENS = np.random.default_rng(0).integers(0, 256, 40)
CONFIGS = {
    "qwen3.5": with_vision(config_of(QWEN35)),
    "qwen3": config_of(QWEN3),
    "qwen3.5-moe": QWEN35_MOE,
    "nemotron-h-moe": NEMOTRON_H_MOE,
}


def convert(folder, tmp_path, **options):
    mlx_lm.convert(str(folder), str(tmp_path / "mlx"), quantize=bool(options), **options)
    return tmp_path / "mlx"


def mlx_logits(folder, tokens):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(tokens)[None])[0])


@pytest.mark.parametrize(
    "mode, bits, group, dtype",
    [
        *(
            ("affine", bits, group, "bfloat16")
            for bits, group in [(2, 32), (3, 128), (4, 64), (5, 64), (6, 128), (8, 64)]
        ),
        ("affine", 4, 32, "float16"),
        ("mxfp4", 4, 32, "bfloat16"),
        ("nvfp4", 4, 16, "bfloat16"),
        ("mxfp8", 8, 32, "bfloat16"),
    ],
)
def test_weights_equal_mlxs(build, tmp_path, mode, bits, group, dtype):
    def widen_the_range(config, tensors):
        table = tensors["model.embed_tokens.weight"]
        table[0], table[1], table[2, :128] = 0, table[1] * 2**-12, table[2, :128] * 2**-12

    source = write_folder(tmp_path / "hf", LLAMA, edit=widen_the_range)
    folder = convert(source, tmp_path, q_mode=mode, q_bits=bits, q_group_size=group, dtype=dtype)
    tensors = mx.load(str(folder / "model.safetensors"))
    parts = [tensors.get(f"model.embed_tokens.{part}") for part in ("weight", "scales", "biases")]
    if mode == "affine":
        parts[1:] = [part.astype(mx.float32) for part in parts[1:]]
    expected = mx.dequantize(*parts, group_size=group, bits=bits, mode=mode, dtype=mx.float32)
    ours = subprocess.check_output([build / "tests/describe_model", folder, "none", "0", "0"])
    assert np.array_equal(np.frombuffer(ours, np.float32), np.array(expected).ravel())
    assert_exact(build, folder)


def mixed_widths(path, *_):
    if path.endswith(("mlp.gate", "shared_expert_gate")):
        return {"bits": 8, "group_size": 64}
    return False if "o_proj" in path else {"bits": 5, "group_size": 32} if "down_proj" in path else True


@pytest.mark.parametrize("options", [{}, {"q_bits": 4, "quant_predicate": mixed_widths}], ids=["bf16", "mixed"])
@pytest.mark.parametrize("name", CONFIGS)
def test_generated_logits_agree(build, tmp_path, name, options):
    config = CONFIGS[name] | {"rope_theta": 100000.0}  # where mlx-lm looks for it
    folder = oracle.write_generated(tmp_path / "hf", config)
    folder = convert(folder, tmp_path, **options)
    pairs = zip(mlx_logits(folder, TOKENS), run_roton(build, folder, TOKENS).logits, strict=True)
    kls = sorted(mean_kl([theirs], [ours]) for theirs, ours in pairs)
    print(f"KL: mean {np.mean(kls):.2e}, median {np.median(kls):.2e}, largest {kls[-1]:.2e}")
    if options:  # 8-bit activations round every position, and can tip a close choice of experts at a few
        assert np.mean(kls[:-2]) < 0.01
    else:
        assert kls[-1] < 1e-4
    assert_exact(build, folder)


@pytest.mark.parametrize("name", ["smollm", "parrot"])
def test_trained_models_give_mlxs_reply(request, roton, tmp_path, name):
    source = request.getfixturevalue(name) / ("hf" if name == "parrot" else "")
    folder = convert(source, tmp_path, q_bits=4)
    model, tokenizer = mlx_lm.load(str(folder))
    messages = [
        {"role": "user", "content": "Say «Hello, world!»" if name == "parrot" else "What is the capital of France?"}
    ]
    expected = mlx_lm.generate(
        model,
        tokenizer,
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False),
        max_tokens=7,
    )
    with Server(roton, folder) as server:
        reply = server.chat(messages, max_tokens=7, chat_template_kwargs={"enable_thinking": False})
    assert reply["choices"][0]["message"]["content"] == expected != ""
