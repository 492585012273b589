"""Reading checkpoints: the weights that come out, and the refusals."""

import json
import math
import random
import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
from helpers import attention_families, checkpoints
from helpers.checkpoints import LLAMA, QWEN3, QWEN35, write_folder, write_gguf
from helpers.families import MODELS
from helpers.logits import BACKEND, assert_exact, matrices_of, mean_kl, run_roton
from helpers.server import Server

TOKENS = np.random.default_rng(0).integers(0, 256, 70)
TINY = replace(QWEN35, blocks=2, hidden=32, ffn=32, heads=2, kv_heads=1, key_heads=1, value_heads=1)


@pytest.fixture
def describe(build):
    def describe(*arguments):
        return subprocess.run([build / "tests/describe_model", *map(str, arguments)], capture_output=True, timeout=60)

    return describe


@pytest.fixture
def accepted(describe):
    def accepted(*arguments):
        done = describe(*arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return accepted


@pytest.fixture
def refusal(describe):
    def refusal(path):
        done = describe(path)
        assert done.returncode == 1
        return done.stderr.decode()

    return refusal


GGUF_TYPES = """F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S
IQ3_XXS IQ3_S IQ4_XS IQ4_NL TQ1_0 TQ2_0 MXFP4 NVFP4"""


@pytest.mark.parametrize("kind", GGUF_TYPES.split())
def test_weights_equal_the_gguf_packages(build, describe, tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", replace(QWEN3, blocks=1, hidden=768), kind)
    tensor = gguf.GGUFReader(path).tensors[0]
    assert (tensor.name, tensor.tensor_type.name) == ("token_embd.weight", kind)
    ours = np.frombuffer(describe(path, "none", 0, 0).stdout, np.float32)
    assert np.array_equal(ours, gguf.quants.dequantize(tensor.data, tensor.tensor_type).ravel())
    if not kind.startswith(("IQ1_M", "IQ2_XS", "IQ2_S", "TQ1")):  # these share their kernels with another
        assert_exact(build, write_gguf(tmp_path / "narrow.gguf", replace(LLAMA, blocks=1), kind))


# Like a real model, it needs no padding, and its scales for each row weigh little.
WIDE = replace(LLAMA, blocks=1, hidden=2048, ffn=2048, vocabulary=384, tied=True)


@pytest.mark.parametrize("kind", ["Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_small_types_stay_as_small_as_their_files_and_that_changes_no_bit(build, tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", replace(WIDE, blocks=2), kind)
    in_file = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    if BACKEND != "cpu":
        assert run_roton(build, path, TOKENS[:3], kernels="integer").weight_bytes < 1.05 * in_file
    compact = run_roton(build, path, TOKENS[:3], backend="cpu", host_memory=1, chunk=1)
    roomy = run_roton(build, path, TOKENS[:3], backend="cpu", kernels="scalar")
    assert compact.weight_bytes < 1.05 * in_file and np.array_equal(compact.logits, roomy.logits)
    assert kind == "Q3_K" or roomy.weight_bytes > 1.2 * in_file


@pytest.mark.parametrize("scaled_by", ["tensor", "block", "mx"])
def test_fp8_stays_as_small_as_its_file_and_gives_the_bits_of_its_values(build, tmp_path, scaled_by):
    def rewrite(packed, config, tensors):
        rng = np.random.default_rng(0)
        for name, (rows, columns) in [(name, t.shape) for name, t in tensors.items() if t.ndim == 2]:
            codes = (
                rng.integers(0, 0x20, (rows, columns), np.uint8) | rng.integers(0, 2, (rows, columns), np.uint8) << 7
            )
            exponents = codes >> 3 & 15
            values = (
                np.where(codes >> 7, -1.0, 1) * ((codes & 7) + 8 * (exponents > 0)) * 2.0 ** (exponents.clip(1) - 10.0)
            )
            module = name.removesuffix("weight")
            if scaled_by == "mx":
                scales = rng.integers(124, 128, (rows, columns // 32), np.uint8)
                values *= 2.0 ** (scales.repeat(32, 1) - 127.0)
                stored = {name: codes.view(np.uint32), f"{module}scales": scales}
            elif scaled_by == "block":  # under a row's largest scale of 1, weights are rounded as a float16 file's are
                scales = rng.uniform(0.1, 1, (math.ceil(rows / 128), columns // 128)).astype(np.float16)
                scales[:, 1] = 1
                values *= scales.repeat(128, 0).repeat(128, 1)[:rows]
                stored = {name: codes.view("V1"), f"{module}weight_scale_inv": scales}
            else:
                values /= 2
                stored = {name: codes.view("V1"), f"{module}weight_scale": np.float32([0.5])}
            tensors |= stored if packed else {name: values}

    packed, twin = (write_folder(tmp_path / str(i), WIDE, "F16", edit=partial(rewrite, i)) for i in (True, False))
    wide = run_roton(build, twin, TOKENS)
    for chunk in 1, len(TOKENS):
        narrow = run_roton(build, packed, TOKENS, chunk=chunk)
        assert wide.logits.std() > 0 and np.array_equal(narrow.logits, wide.logits)
    assert narrow.weight_bytes < 1.05 * (packed / "model.safetensors").stat().st_size


def test_a_scale_beside_nvfp4_codes_multiplies_them(describe, tmp_path):
    def add_scales(keys, tensors):
        tensors["token_embd.scale"], tensors["token_embd.input_scale"] = np.float32([0.375]), np.float32([9])

    plain, scaled = (
        np.frombuffer(describe(write_gguf(tmp_path / "m.gguf", LLAMA, "NVFP4", edit=edit), "none", 0, 0).stdout, "f4")
        for edit in (None, add_scales)
    )
    assert plain.any() and np.array_equal(scaled, plain * 0.375)


@pytest.mark.parametrize("shape", [replace(QWEN35, value_heads=6, tied=False), QWEN3, LLAMA], ids=lambda s: s.family)
def test_every_form_of_a_model_gives_the_same_logits(build, tmp_path, shape):
    expected = run_roton(build, write_folder(tmp_path / "plain", shape), TOKENS).logits
    unaligned = shutil.copytree(tmp_path / "plain", tmp_path / "unaligned")
    checkpoints.write_safetensors(unaligned / "model.safetensors", checkpoints.random_tensors(shape), "F32", 3)
    config = unaligned / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    for path in [
        unaligned,
        write_folder(tmp_path / "sharded", shape, shards=3),
        write_gguf(tmp_path / "separate.gguf", shape),
        write_gguf(tmp_path / "fused.GGUF", shape, fused=True),
        write_gguf(tmp_path / "split.gguf", shape, tensors_a_file=7),
    ]:
        assert mean_kl(expected, run_roton(build, path, TOKENS).logits) < 1e-3, path
    assert mean_kl(expected, run_roton(build, write_folder(tmp_path / "other", shape, seed=1), TOKENS).logits) > 1


def test_ollamas_variant_reads_the_same(build, tmp_path):
    def as_ollama(keys, tensors):
        del keys["full_attention_interval"]
        keys |= {"attention.head_count_kv": [0, 2, 0, 2], "rope.dimension_sections": [11, 11, 10]}
        keys |= {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "vision.block_count": 1}
        for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
            tensors[name.removesuffix(".bias")] = tensors.pop(name)
        tensors |= {"v.blk.0.norm1.weight": np.ones(8, np.float32), "mtp.norm.weight": np.ones(256, np.float32)}

    plain, variant = write_gguf(tmp_path / "a.gguf"), write_gguf(tmp_path / "sha256-0123", edit=as_ollama)
    assert np.array_equal(run_roton(build, plain, TOKENS).logits, run_roton(build, variant, TOKENS).logits)


@pytest.fixture(scope="module")
def tiny_run(build, tmp_path_factory):
    return run_roton(build, write_folder(tmp_path_factory.mktemp("tiny"), TINY), TOKENS)


def assert_same_model(build, path, expected):
    run = run_roton(build, path, TOKENS)
    assert np.array_equal(run.logits, expected.logits) and run.fingerprint == expected.fingerprint


@pytest.mark.parametrize("index", ["absent shards", "older shards", "damaged", "absent extra"])
def test_the_single_file_wins_over_an_index(build, tiny_run, tmp_path, index):
    write_folder(tmp_path, TINY, seed=1, shards=2)
    write_folder(tmp_path, TINY)
    if index == "absent shards":
        next(tmp_path.glob("model-*")).unlink()
    elif index != "older shards":
        files = {"a": "model.safetensors", "mtp.fc.weight": "model_mtp.safetensors"}
        (tmp_path / "model.safetensors.index.json").write_text(
            "{" if index == "damaged" else json.dumps({"weight_map": files})
        )
    assert_same_model(build, tmp_path, tiny_run)


@pytest.mark.parametrize(
    "prefix, extra",
    [
        ("model.language_model.", "model.language_model.visual.blocks.0.norm1.weight"),
        ("model.language_model.language_model.language_model.", "model.language_model.visual.merger.norm.bias"),
        ("language_model.", "visual.pos_embed.weight"),
        ("", "rotary_emb.inv_freq"),
        ("_orig_mod.model.", "v_head.summary.weight"),
        ("model.", "model.layers.1.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_tensors_under_other_wrappers(build, tiny_run, tmp_path, prefix, extra):
    def rename(_, tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)
        tensors[extra] = np.ones(8, np.float32)

    assert_same_model(build, write_folder(tmp_path, TINY, edit=rename), tiny_run)


def test_booleans_may_be_numbers(accepted, tmp_path):
    accepted(write_folder(tmp_path, TINY, edit=setting(attention_bias=0, attn_output_gate=1, hidden_size=32.0)))


def test_an_mtp_file_beside_a_model_drafts_as_if_it_were_inside(roton, tmp_path):
    def add_predictor(keys, tensors):
        keys |= {"block_count": 3, "nextn_predict_layers": 1}
        tensors |= {name.replace("blk.1.", "blk.2."): tensors[name] for name in list(tensors) if "blk.1." in name}
        tensors |= {
            f"blk.2.nextn.{name}.weight": np.ones(32, np.float32) for name in ("enorm", "hnorm", "shared_head_norm")
        }
        tensors["blk.2.nextn.eh_proj.weight"] = np.eye(32, 64, dtype=np.float32)

    def only_predictor(keys, tensors):
        add_predictor(keys, tensors)
        for name in [name for name in tensors if name.startswith(("blk.0.", "blk.1."))]:
            del tensors[name]

    def drafts(path, method="mtp"):
        with Server(roton, path, "--context", 256, "--draft", method, "--draft-depth", 1) as server:
            text = server.post(
                "/v1/completions", {"prompt": "Hi", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
            )["choices"][0]["text"]
            metrics = server.metrics()
            return text, metrics["roton_drafted_tokens_total"], metrics["roton_accepted_tokens_total"], server.log()

    inside = drafts(write_gguf(tmp_path / "whole-BF16.gguf", TINY, edit=add_predictor))
    model = write_gguf(tmp_path / "tiny-BF16.gguf", TINY)
    write_gguf(tmp_path / "mtp-another-BF16.gguf", replace(TINY, ffn=64), edit=only_predictor)
    sidecar = write_gguf(tmp_path / "mtp-tiny-F32.gguf", TINY, edit=only_predictor)
    assert drafts(model)[:3] == inside[:3] and inside[2] > 0
    sidecar.write_bytes(sidecar.read_bytes()[:-100])
    text, _, _, log = drafts(model, "auto")
    assert text == inside[0] and "predictor is not used" in log and sidecar.name in log


def sampled(roton, model, *options):
    command = [roton, "run", model, "Hi", "--seed=1", "--max-tokens=200", "--threads=1", "--context=256", *options]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return done.stdout, done.stderr.decode()


def test_sampling_defaults_in_quotes_are_used_and_others_are_named(roton, tmp_path):
    write_folder(tmp_path, TINY)
    expected, _ = sampled(roton, tmp_path, "--temperature=0.6", "--top-k=0", "--top-p=1")
    assert sampled(roton, tmp_path)[0] != expected
    settings = {"temperature": "0.6", "top_k": -1, "top_p": "high", "min_p": 7, "do_sample": "true"}
    settings |= {"num_beams": 1, "suppress_tokens": [], "typical_p": 0.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    text, warnings = sampled(roton, tmp_path)
    assert text == expected and 'top_p is "high"' in warnings and "min_p is 7" in warnings
    assert re.findall(r"does not use (\w+)", warnings) == ["typical_p"]
    stop = re.search(rb"\w", expected[1:])[0]
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "stop_strings": stop.decode()}))
    assert sampled(roton, tmp_path)[0] == expected.partition(stop)[0] + b"\n"
    (tmp_path / "generation_config.json").write_text('{"do_sample": "False"}')
    assert sampled(roton, tmp_path) == sampled(roton, tmp_path, "--temperature=0")


@pytest.mark.parametrize("shape, temperature", [(TINY, 1), (replace(QWEN3, blocks=1), 0.6)], ids=["qwen3.5", "qwen3"])
def test_files_without_sampling_defaults_get_their_familys(roton, tmp_path, shape, temperature):
    for model in write_gguf(tmp_path / "m.gguf", shape), write_folder(tmp_path / "m", shape):
        published = sampled(roton, model, f"--temperature={temperature}", "--top-k=20", "--top-p=0.95")
        assert sampled(roton, model) == published != sampled(roton, model, "--temperature=0.7", "--top-k=40")


def test_a_template_and_tokens_in_the_older_files(roton, tmp_path):
    write_folder(tmp_path, TINY)
    expected = sampled(roton, tmp_path)
    template = TINY.template.replace("'<|im_end|>", "eos_token + '")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    assert sampled(roton, tmp_path) == expected


@pytest.mark.parametrize("change, tied", [(0, True), (1, False)])
def test_a_tied_head_that_is_stored_anyway(accepted, tmp_path, change, tied):
    def add_head(config, tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + np.float32(change)

    assert accepted(write_folder(tmp_path, TINY, edit=add_head))["tied"] == tied


def test_rope_frequencies_are_correctly_rounded(accepted, tmp_path):
    frequencies = np.float32(accepted(write_folder(tmp_path, QWEN3))["layers"][1]["frequencies"])
    assert np.array_equal(frequencies, 1 / np.float32(checkpoints.THETA ** (np.arange(64) / 64)))


def test_the_fingerprint_follows_weights_and_settings_but_not_the_path(build, tmp_path):
    def fingerprint(path, **options):
        return run_roton(build, path, [0], **options).fingerprint

    def nudged(name):
        def edit(config, tensors):
            tensors[name].flat[tensors[name].size // 3] += 0.25

        return write_folder(tmp_path / name, TINY, edit=edit)

    plain = write_folder(tmp_path / "plain", TINY)
    assert fingerprint(plain) == fingerprint(shutil.copytree(plain, tmp_path / "copy"), threads=2)
    others = [nudged(name) for name in checkpoints.tensor_shapes(TINY)]
    others.append(write_folder(tmp_path / "epsilon", TINY, edit=lambda config, _: config.update(rms_norm_eps=1e-5)))
    prints = [fingerprint(plain, quantize="q4"), fingerprint(plain, quantize="q8"), *map(fingerprint, [plain, *others])]
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize(
    "mode, hidden, tied, layout, limit",
    [
        ("q4", 512, False, "4-min-256", 0.073),
        ("q4", 512, True, "6-zero-256", 0.018),
        ("q4", 352, False, "5-zero-32", 0.042),
        ("q8", 352, False, "8-zero-32", 0.006),
        ("q4", 200, False, "bf16", 0),
    ],
)
def test_quantising_keeps_weights_close(accepted, describe, tmp_path, mode, hidden, tied, layout, limit):
    def add_edge_cases(config, tensors):
        table = tensors["model.embed_tokens.weight"]
        table[0], table[1], table[2], table[3, :40] = 0, 2**-4, -(2**-4), 0

    folder = write_folder(tmp_path, replace(LLAMA, blocks=1, hidden=hidden, tied=tied), edit=add_edge_cases)
    assert accepted(folder, mode)["layers"][0]["matrices"][0][2] == layout
    exact, close = (
        np.frombuffer(describe(folder, m, 0, 0).stdout, np.float32).reshape(-1, hidden) for m in ("none", mode)
    )
    assert np.linalg.norm(close - exact) <= limit * np.linalg.norm(exact)
    assert np.all(np.linalg.norm(close - exact, axis=1) <= 1.3 * limit * np.linalg.norm(exact, axis=1))


def setting(**values):
    return lambda config, _: config.update(values)


def key(name, value):
    return lambda keys, _: keys.update({name: value})


def tensor(name, *size, value=1.0):
    return lambda _, tensors: tensors.update({name: np.full(size, value, np.float32)})


@pytest.mark.parametrize(
    "edit, cause",
    [
        (setting(model_type="gemma3"), "'gemma3' is not supported"),
        (setting(hidden_act="gelu"), "hidden_act is gelu"),
        (setting(attention_bias=True), "attention_bias"),
        (setting(attn_output_gate=False), "attn_output_gate"),
        (setting(rope_scaling={"type": "longrope", "factor": 4}), "longrope"),
        (setting(layer_types=["linear_attention", "sliding_attention"]), "sliding_attention"),
        (setting(layer_types=["linear_attention"]), "layer 1 no type"),
        (setting(quantization_config={"quant_method": "bitsandbytes"}), "quantization_config"),
        (setting(quantization_config={"transform_config": {"groups": [1]}}), "rotates activations"),
        (setting(hidden_size=None), "hidden_size is missing"),
        (setting(hidden_size="32"), "hidden_size is"),
        (setting(num_attention_heads=2**40), "num_attention_heads"),
        (setting(num_key_value_heads=3), "cannot share"),
        (setting(rms_norm_eps=-1), "rms_norm_eps"),
        (setting(intermediate_size=64), "gate_proj.weight has the shape [32, 32]"),
        (setting(num_hidden_layers=1), "model.layers.1."),
        (setting(tie_word_embeddings=False), "lm_head.weight is missing"),
        (tensor("model.layers.1.self_attn.q_proj.bias", 256), "q_proj.bias"),
        (tensor("model.norm.weight", 32, value=math.nan), "not finite"),
        (lambda _, tensors: tensors.pop("model.layers.0.linear_attn.A_log"), "A_log is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_would_compute_otherwise_is_refused(refusal, tmp_path, edit, cause):
    assert cause in refusal(write_folder(tmp_path / "m", TINY, edit=edit)).removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    "edit, cause",
    [
        (key("general.architecture", "clip"), "'clip' is not supported"),
        (key("general.type", "adapter"), "not a model"),
        (key("attention.sliding_window", 512), "sliding_window"),
        (key("attention.causal", False), "causal"),
        (key("rope.scaling.type", "longrope"), "longrope"),
        (key("rope.dimension_count", 128), "RoPE"),
        (key("prism.hadamard.version", 1), "hadamard"),
        (key("nextn_predict_layers", 1), "blk.1."),
        (tensor("blk.0.ffn_up.scale", 1), "ffn_up.scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_file_that_would_compute_otherwise_is_refused(refusal, tmp_path, edit, cause):
    assert cause in refusal(write_gguf(tmp_path / "m.gguf", TINY, edit=edit)).removeprefix(str(tmp_path))


def test_an_unsupported_type_is_named_with_a_file_that_works(refusal, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", LLAMA)
    gguf.GGUFReader(path, "r+").tensors[0].field.parts[4][0] = 200
    assert "stored as an unknown type" in refusal(path) and "Q4_K_M" in refusal(path)


def test_missing_and_cut_off_files_are_named_and_exit_with_1(roton, tmp_path):
    def fails(model, named, cause):
        done = subprocess.run([roton, "eval", model, "--text", __file__], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (1, "")
        assert str(named) in done.stderr and cause in done.stderr

    single, folder = write_gguf(tmp_path / "m.gguf", TINY), write_folder(tmp_path / "folder", TINY, shards=2)
    shard = folder / "model-00002-of-00002.safetensors"
    for model, file in (single, single), (folder, shard):
        whole = file.read_bytes()
        for contents, cause in [
            (whole[:-1024], "cut off"),
            (whole[:100], "cut off"),
            (b"", "empty"),
            (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
            (b"<!DOCTYPE html>", "web page"),
            (b"PK\x03\x04" * 9, "is not a"),
        ]:
            file.write_bytes(contents)
            fails(model, file, cause)
        file.unlink()
        fails(model, file, "o such file")
    (folder / "config.json").unlink()
    fails(folder, folder, "config.json")
    (folder / "adapter_config.json").touch()
    fails(folder, folder, "LoRA")
    lone = folder / "model-00001-of-00002.safetensors"
    fails(lone, lone, "name the folder")

    first = write_gguf(tmp_path / "split.gguf", TINY, tensors_a_file=20)
    second = tmp_path / "split-00002-of-00002.gguf"
    fails(second, second, "-00001-of-")
    second.unlink()
    fails(first, second, "No such file")


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_damaged_headers_never_crash(describe, tmp_path, form):
    model = write_gguf(tmp_path / "m.gguf", TINY, "Q8_0") if form == "gguf" else write_folder(tmp_path, TINY)
    file = model if form == "gguf" else model / "model.safetensors"
    whole, rng, outcomes = file.read_bytes(), random.Random(0), set()
    end = gguf.GGUFReader(file).data_offset if form == "gguf" else int.from_bytes(whole[:8], "little")
    for trial in range(300):
        damaged = bytearray(whole)
        place = rng.choice([rng.randrange(1000), end - 1 - rng.randrange(1600)])
        noise = rng.choice([b"\xff" * 8, b"\0" * 4, b"\x7f", b"9", rng.randbytes(1)])
        damaged[place : place + len(noise)] = noise
        file.write_bytes(damaged)
        done = describe(model)
        assert done.returncode in (0, 1) and b"Sanitizer" not in done.stderr, f"trial {trial}"
        assert b"runtime error" not in done.stderr, f"trial {trial}"
        outcomes.add(done.returncode)
    assert 1 in outcomes


def write_hollow(path, shapes, dtypes=None):
    """A safetensors file of zeros that takes no room on the disk. Tensors are BF16 unless `dtypes` says otherwise."""
    header, end = {}, 0
    for name, size in shapes.items():
        dtype = (dtypes or {}).get(name, "BF16")
        length = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}[dtype] * math.prod(size)
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [end, end := end + length]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def test_the_published_27b_is_accepted_tensor_for_tensor(accepted, shared, tmp_path):
    source = shared / "real-configs/Qwen3.8-27B"
    for name in "config.json", "model.safetensors.index.json":
        shutil.copy(source / name, tmp_path)
    rows = [line.split("\t") for line in (source / "tensors.tsv").read_text().splitlines()[1:]]
    files = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    for file in set(files.values()):
        write_hollow(tmp_path / file, {name: json.loads(size) for name, _, size, _ in rows if files[name] == file})
    model = accepted(tmp_path)
    text = [json.loads(size) for name, _, size, _ in rows if not name.startswith(("mtp.", "model.visual."))]
    assert model["parameters"] == sum(map(math.prod, text))
    assert [layer["kind"] for layer in model["layers"][1:-1:2]] == (["delta_net"] * 3 + ["attention"]) * 16


SMALLEST = checkpoints.Shape("qwen3_5", 24, 1024, 3584, 8, 2, 256, 16, 16, 128, 4, 248320)
PUBLISHED = {
    "Qwen3.5-0.8B": ("model.language_model.", SMALLEST, 32, 1e7),
    "mlx-community--Qwen3.5-4B-4bit": (
        "language_model.model.",
        replace(SMALLEST, blocks=32, hidden=2560, ffn=9216, heads=16, kv_heads=4, value_heads=32),
        32,
        1e7,
    ),
    "Qwen3-0.6B": (
        "model.",
        replace(QWEN3, blocks=28, hidden=1024, ffn=3072, heads=16, kv_heads=8, vocabulary=151936),
        64,
        1e6,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_are_accepted(accepted, shared, tmp_path, name):
    root, shape, pairs, theta = PUBLISHED[name]
    shutil.copy(shared / "real-configs" / name / "config.json", tmp_path)
    shapes = {name.replace("model.", root): size for name, size in checkpoints.tensor_shapes(shape).items()}
    write_hollow(tmp_path / "model.safetensors", shapes)
    model = accepted(tmp_path)
    assert model["tied"] and len(model["layers"]) == 2 * shape.blocks + 2
    assert np.allclose(model["layers"][7]["frequencies"], theta ** -(np.arange(pairs) / pairs), atol=0)


@pytest.mark.parametrize(
    "name, billions",
    [
        ("gemma-4-small", 4.6),
        ("google--gemma-4-26B-A4B", 25.2),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 30.7),
        ("openai--gpt-oss-20b", 20.9),
    ],
)
def test_published_configs_of_gemma_and_gpt_oss(accepted, shared, tmp_path, name, billions):
    config = json.loads(
        shutil.copy(shared / "real-configs" / name / "config.json", tmp_path / "config.json").read_text()
    )
    shapes = attention_families.shapes_of(config.get("text_config", config))
    if "text_config" in config:
        shapes = {name.replace("model.", "model.language_model.", 1): size for name, size in shapes.items()}
        shapes |= {f"model.{part}.weight": (8,) for part in ("vision_tower", "audio_tower", "embed_vision")}
    scalars = {name: np.ones(shapes.pop(name)) for name in list(shapes) if name.endswith("layer_scalar")}  # not 0
    checkpoints.write_safetensors(tmp_path / "scalars.safetensors", scalars)
    write_hollow(tmp_path / "rest.safetensors", shapes)
    files = dict.fromkeys(scalars, "scalars.safetensors") | dict.fromkeys(shapes, "rest.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert round(accepted(tmp_path)["parameters"] / 1e9, 1) == billions


def test_gpt_oss_experts_in_mxfp4_are_the_floats_that_they_mean(build, tmp_path):
    def form(index):
        def edit(config, tensors):
            chosen = attention_families.as_mxfp4(tensors)[index]
            tensors.clear()
            tensors |= chosen
            config["quantization_config"] = {"quant_method": "mxfp4"}

        return list(matrices_of(build, MODELS["gpt-oss"].write(tmp_path / str(index), edit)))

    packed, floats = form(0), form(1)
    assert [layout for layout, _ in packed].count("4-fp4-32") == 6
    assert all(np.array_equal(ours, true) for (_, ours), (_, true) in zip(packed, floats, strict=True))


@pytest.mark.parametrize(
    "name, settings, cause",
    [
        ("gemma4", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no earlier block"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 32}}}, "q_norm.weight has the shape"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gpt-oss", {"intermediate_size": 64}, "call for 6 by 288 by 128"),
        ("glm4-moe-lite", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ("glm4-moe-lite", {"kv_lora_rank": 100}, "multiple of 32"),
        ("glm4-moe-lite", {"n_group": 2}, "n_group"),
    ],
)
def test_other_kinds_of_attention_are_refused(refusal, tmp_path, name, settings, cause):
    assert cause in refusal(MODELS[name].with_settings(**settings).write(tmp_path / "m")).removeprefix(str(tmp_path))


def expand(listing, stand_ins):
    """The shapes and types in a list of tensors in which block stand_ins[i] stands for block i."""
    shapes, dtypes = {}, {}
    for name, dtype, size in (line.split("\t") for line in listing.read_text().splitlines() if line[0] != "#"):
        block = None if name.startswith("mtp") else re.search(r"layers\.(\d+)\.", name)
        names = (
            [name.replace(block[0], f"layers.{i}.") for i, n in enumerate(stand_ins) if n == int(block[1])]
            if block
            else [name]
        )
        for full in (each.format(E=expert) for each in names for expert in range(128 if "{E}" in name else 1)):
            shapes[full], dtypes[full] = json.loads(size), dtype
    return shapes, dtypes


NEMOTRON_30B = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
LISTED = {
    "Qwen3.5-35B-A3B": ("Qwen3.6-35B-A3B", [0, 0, 0, 11] * 10, 34.7),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": ("Qwen3.6-35B-A3B", [0, 0, 0, 11] * 10, 34.7),
    "unsloth--Qwen3.8-27B-NVFP4": ("unsloth--Qwen3.8-27B-NVFP4", [0, 0, 0, 11] * 16, 26.9),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
        [{"M": 0, "E": 1, "*": 12}[letter] for letter in NEMOTRON_30B],
        31.6,
    ),
}


@pytest.mark.parametrize("name", LISTED)
def test_published_configs_accept_published_tensor_lists(accepted, shared, tmp_path, name):
    listing, stand_ins, billions = LISTED[name]
    shutil.copy(shared / "real-configs" / name / "config.json", tmp_path)
    shapes, dtypes = expand(shared / "real-configs" / listing / "tensors.tsv", stand_ins)
    if name.startswith("unsloth"):  # the list is an excerpt
        shapes["model.language_model.norm.weight"] = [5120]
    write_hollow(tmp_path / "model.safetensors", shapes, dtypes)
    assert round(accepted(tmp_path)["parameters"] / 1e9, 1) == billions


@pytest.mark.parametrize(
    "name, cause",
    [
        ("Qwen3-30B-A3B", "embed_tokens.weight is missing"),
        ("Qwen3.5-122B-A10B-FP8", "embed_tokens.weight is missing"),
        ("Qwen3.8-27B-DFlash2", "drafter"),
    ],
)
def test_published_configs_without_a_tensor_list(refusal, shared, tmp_path, name, cause):
    shutil.copy(shared / "real-configs" / name / "config.json", tmp_path)
    write_hollow(tmp_path / "model.safetensors", {})
    assert cause in refusal(tmp_path)
