"""Logits against transformers in float32 and llama.cpp, on files that their own code wrote. Run with -s for figures."""

import dataclasses
import functools
import inspect
import json
import shutil
import textwrap
from dataclasses import replace
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import safetensors.torch
import tokenizers
from helpers import transformers_oracle as oracle
from helpers.checkpoints import LLAMA, QWEN2, QWEN3, QWEN35, config_of, gguf_order, with_vision
from helpers.generated import NEMOTRON_H, NEMOTRON_H_MOE, QWEN3_MOE, QWEN35_MOE
from helpers.llama_peer import LlamaPeer
from helpers.logits import FLOAT_KL_FACTOR, assert_exact, kl_by_position, mean_kl, run_roton, top1_agreement

MAX_KL = 3e-6 * FLOAT_KL_FACTOR
MAX_KL_WITH_EXPERTS = 1e-4 * FLOAT_KL_FACTOR  # one row whose router is nearly tied gives 6e-5
MAX_KL_WITH_8_BIT_KV = {"smollm": 1.2e-3, "parrot": 7e-5}
PEER_MARGIN = 1.2
POSITIONS = 1024


@pytest.fixture(scope="module")
def peer(llama_cpp):
    peer = LlamaPeer(llama_cpp)
    yield peer
    peer.close()


@dataclasses.dataclass
class Subject:
    folder: object
    tokens: list
    scratch: object
    peer: LlamaPeer

    @functools.cached_property
    def reference(self):
        return oracle.logits_of(oracle.load(self.folder), self.tokens)

    def gguf(self, kind="BF16", fused=True):
        path = self.scratch / ("fused.gguf" if fused else "separate.gguf")
        if not path.exists():
            self.peer.convert(self.folder, path, fused)
        return path if kind == "BF16" else self.peer.quantize(path, kind)


def assert_near(reference, logits, folder):
    kls = kl_by_position(reference, logits)
    print(f"KL: mean {kls.mean():.2e}, median {np.median(kls):.2e}")
    config = (folder / "config.json").read_text()
    has_experts = '_moe"' in config or '"moe"' in config
    assert np.median(kls) < MAX_KL
    assert kls.mean() < (MAX_KL_WITH_EXPERTS if has_experts else MAX_KL)


def assert_as_close_as_the_peer(build, subject, path):
    reference = oracle.logits_of(oracle.load_dequantized(subject.folder, path), subject.tokens)
    ours = mean_kl(reference, run_roton(build, path, subject.tokens).logits)
    theirs = mean_kl(reference, subject.peer.logits(path, subject.tokens))
    print(f"KL from the dequantised weights: {ours:.2e}, llama.cpp {theirs:.2e}")
    assert ours <= PEER_MARGIN * theirs
    return theirs


@pytest.fixture(scope="module", params=["smollm", "parrot"])
def trained(request, peer, tmp_path_factory):
    folder = request.getfixturevalue(request.param) / ("hf" if request.param == "parrot" else "")
    encode = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    halves = [
        encode(text).ids[: POSITIONS // 2] for text in (topics["objects"], inspect.getsource(textwrap.TextWrapper))
    ]
    assert sum(map(len, halves)) == POSITIONS
    scratch = tmp_path_factory.mktemp(request.param)
    yield Subject(folder, halves[0] + halves[1], scratch, peer)
    shutil.rmtree(scratch)


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_trained_at_16_bits(build, trained, source):
    logits = run_roton(build, trained.folder if source == "folder" else trained.gguf(), trained.tokens).logits
    kl, agreement = mean_kl(trained.reference, logits), top1_agreement(trained.reference, logits)
    print(f"KL {kl:.2e}, top-1 {agreement:.2%}")
    assert kl < MAX_KL / 3 and agreement > 0.995


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q8_0", "Q4_0", "IQ4_XS"])
def test_trained_and_quantised(build, trained, kind):
    peer_kl = assert_as_close_as_the_peer(build, trained, trained.gguf(kind))
    assert peer_kl < 0.02, "the reference is miswired"


@pytest.mark.parametrize("kind", ["IQ3_S", "Q2_K"])
@pytest.mark.parametrize("trained", ["parrot"], indirect=True)  # SmolLM2's rows are too short for these
def test_trained_and_quantised_hard(build, trained, kind):
    assert assert_as_close_as_the_peer(build, trained, trained.gguf(kind)) < 0.02


@pytest.mark.parametrize(("trained", "bound"), MAX_KL_WITH_8_BIT_KV.items(), indirect=["trained"], scope="module")
def test_trained_with_keys_in_8_bits(build, trained, bound):
    kl = mean_kl(trained.reference, run_roton(build, trained.folder, trained.tokens, kv=8).logits)
    print(f"KL {kl:.2e}")
    assert kl < bound


def test_trained_with_keys_in_4_bits(build, trained):
    ours = mean_kl(trained.reference, run_roton(build, trained.folder, trained.tokens, kv=4).logits)
    peer_logits = trained.peer.logits(trained.gguf(), trained.tokens, cache_type=int(gguf.GGMLQuantizationType.Q4_0))
    theirs = mean_kl(trained.reference, peer_logits)
    print(f"KL {ours:.2e}, llama.cpp's q4_0 cache {theirs:.2e}")
    assert ours <= PEER_MARGIN * theirs


@pytest.mark.parametrize("mode, kind", [("q4", "Q4_K_M"), ("q8", "Q8_0")])
def test_quantising_at_load_matches_the_peers_quantiser(build, trained, mode, kind):
    path = trained.gguf(kind)
    ours, file = run_roton(build, trained.folder, trained.tokens, quantize=mode), run_roton(build, path, [0])
    kl, theirs = (
        mean_kl(trained.reference, logits) for logits in (ours.logits, trained.peer.logits(path, trained.tokens))
    )
    print(f"KL {kl:.2e} in {ours.weight_bytes} bytes; llama.cpp's {kind} {theirs:.2e} in {file.weight_bytes}")
    assert kl <= theirs * (1 if mode == "q4" else PEER_MARGIN)
    assert ours.weight_bytes <= 1.01 * file.weight_bytes


def plant_outliers(parameters):
    """Channels a thousand times the usual size: in the residual stream, after each norm, and inside each FFN."""
    for name, values in parameters.items():
        if name.endswith("layernorm.weight"):
            values[40] = 999
        if (
            "layers" in name
            and values.ndim == 2
            and not name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
        ):
            values[:, 40] /= 1000
        if name.endswith("up_proj.weight"):
            values[70] *= 1000
        if name.endswith("down_proj.weight"):
            values[:, 70] /= 1000
    parameters["model.embed_tokens.weight"][:16, 7] = 125  # as in published models, only at a few tokens


def with_rope(shape, **parameters):
    config = config_of(shape)
    config["rope_parameters"] |= parameters
    return config


HYBRID = replace(QWEN35, head_size=256, attention_interval=4)
TRUE_SMALLEST = replace(
    HYBRID, blocks=24, hidden=1024, ffn=3584, heads=8, key_heads=16, value_heads=16, vocabulary=248320
)
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
OTHER_FAMILIES = {
    "qwen3.5-moe": QWEN35_MOE,
    "qwen3-moe": QWEN3_MOE,
    "nemotron-h": NEMOTRON_H,
    "nemotron-h-moe": NEMOTRON_H_MOE,
}
GENERATED = {
    "ratio-1": config_of(replace(HYBRID, value_heads=2)),
    "ratio-2-untied": with_vision(config_of(replace(HYBRID, tied=False))),
    "ratio-3": config_of(replace(HYBRID, value_heads=6)),
    "odd-sizes": config_of(
        replace(HYBRID, hidden=200, ffn=328, heads=3, kv_heads=1, key_heads=1, value_heads=3, vocabulary=1001)
    ),
    "odd-blocks": config_of(replace(QWEN3, hidden=352, ffn=416, heads=5, kv_heads=5, vocabulary=333)),
    "outliers": config_of(replace(HYBRID, tied=False)),
    "qwen3": config_of(QWEN3),
    "qwen2-yarn": with_rope(QWEN2, rope_type="yarn", factor=4.0, original_max_position_embeddings=1024),
    "llama3-rope": with_rope(replace(LLAMA, tied=False), rope_type="llama3", **LLAMA3_ROPE),
    "linear-rope": with_rope(LLAMA, rope_type="linear", factor=4.0),
    "true-0.8b": with_vision(
        with_rope(TRUE_SMALLEST, rope_theta=1e7),
        depth=12,
        hidden_size=768,
        intermediate_size=3072,
        num_heads=12,
    ),
}


@pytest.fixture(scope="module", params=GENERATED | OTHER_FAMILIES)
def generated(request, peer, tmp_path_factory):
    name, scratch = request.param, tmp_path_factory.mktemp("generated")
    folder = oracle.write_generated(
        scratch / "hf", (GENERATED | OTHER_FAMILIES)[name], plant_outliers if name == "outliers" else None
    )
    tokens = np.random.default_rng(0).integers(0, 256, 70 if name == "true-0.8b" else 300)
    yield Subject(folder, tokens, scratch, peer)
    shutil.rmtree(scratch)


@pytest.mark.parametrize("source", ["folder", "fused", "separate"])
def test_generated_at_16_bits(build, generated, source):
    path = generated.folder if source == "folder" else generated.gguf(fused=source == "fused")
    logits = run_roton(build, path, generated.tokens).logits
    stepped = run_roton(build, path, generated.tokens[:8], chunk=1).logits
    assert_near(generated.reference, logits, generated.folder)
    assert np.array_equal(stepped, logits[:8])
    if source == "fused":  # llama.cpp rounds activations to BF16, which over 24 random blocks costs it 0.003
        assert mean_kl(generated.peer.logits(path, generated.tokens), logits) < 0.005


@pytest.mark.parametrize("generated", [name for name in GENERATED if name != "true-0.8b"], indirect=True)
def test_generated_and_quantised(build, generated):
    assert_as_close_as_the_peer(build, generated, generated.gguf("Q4_K_M"))


@pytest.mark.parametrize("generated", OTHER_FAMILIES, indirect=True)
def test_other_families_quantised(build, generated):
    """The reference is llama.cpp on the file widened to F32. A few changed choices of expert weigh on the mean."""
    path = generated.gguf("Q4_K_M")
    reference = generated.peer.logits(generated.peer.quantize(path, "F32"), generated.tokens)
    ours = mean_kl(reference, run_roton(build, path, generated.tokens).logits)
    theirs = mean_kl(reference, generated.peer.logits(path, generated.tokens))
    print(f"KL from the dequantised weights: {ours:.2e}, llama.cpp {theirs:.2e}")
    assert ours <= 2 * theirs
    assert_exact(build, path)


@pytest.mark.parametrize(
    "config",
    [
        QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]},
        NEMOTRON_H_MOE | {"norm_topk_prob": False, "time_step_limit": [0.3, 1.0]},
    ],
    ids=["qwen3-moe", "nemotron-h-moe"],
)
def test_settings_that_only_folders_have(build, tmp_path, config):
    folder, tokens = oracle.write_generated(tmp_path, config), np.random.default_rng(0).integers(0, 256, 100)
    assert_near(oracle.logits_of(oracle.load(folder), tokens), run_roton(build, folder, tokens).logits, folder)


def test_the_two_gguf_forms_differ(peer, tmp_path):
    subject = Subject(oracle.write_generated(tmp_path / "hf", GENERATED["ratio-1"]), [], tmp_path, peer)
    fused, separate = ({t.name for t in gguf.GGUFReader(subject.gguf(fused=f)).tensors} for f in (True, False))
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight", "blk.3.attn_qkv.weight"} <= fused - separate


def tile_value_heads(name, values):
    return values[gguf_order(replace(HYBRID, value_heads=6), name, values.shape)]


def drop_attention_gate(name, values):
    if name.endswith("q_proj.weight"):
        values.view(HYBRID.heads, 2, -1)[:, 1] = 0
    return values


MISTAKES = {
    "value heads tiled": tile_value_heads,
    "no attention gate": drop_attention_gate,
    "conv reversed": lambda name, values: values.flip(-1) if "conv1d" in name else values,
    "no decay": lambda name, values: values - 50 if "A_log" in name else values,
    "no 1 in the key norm": lambda name, values: values - 1 if "k_norm" in name else values,
    "another theta": lambda name, values: values,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_fails_the_limit(build, tmp_path, mistake):
    """Each gives Roton the weights that a loader with that mistake would make of the true ones."""
    folder = oracle.write_generated(tmp_path, GENERATED["ratio-3"])
    tokens = np.random.default_rng(0).integers(0, 256, 300)
    reference = oracle.logits_of(oracle.load(folder), tokens)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = {name: MISTAKES[mistake](name, values).contiguous() for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if mistake == "another theta":
        (folder / "config.json").write_text(json.dumps(with_rope(replace(HYBRID, value_heads=6), rope_theta=1e4)))
    kl = mean_kl(reference, run_roton(build, folder, tokens).logits)
    print(f"KL {kl:.2e}")
    assert kl > 0.01
