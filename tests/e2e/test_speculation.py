"""Drafts change no reply, whichever way they are made."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import checkpoints
from helpers.drafters import FIRST, SECOND, write_drafter
from helpers.families import MODELS
from helpers.server import Server

QUESTION = "Write a C function that reverses a string, then explain it."
CODE = "def area(width, height):\n    return width * height"
TOOLS = [
    {"type": "function", "function": {"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}}
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
SAMPLED = {"temperature": 0.8, "seed": 3, "presence_penalty": 0.5}
REQUESTS = [
    (QUESTION, {}),
    (QUESTION, SAMPLED),
    (f"Say «{CODE}»", {"stop": ["height\n", "* h"]}),
    (f"Call «write» with «text»=«{CODE}»", {"tools": TOOLS, **SAMPLED}),
    (
        'Say «{"n": 42, "m": 1}»',
        {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}}},
    ),
]


def replies(roton, model, *options):
    with Server(roton, model, *options) as server:
        choices = [server.chat(text, max_tokens=200, logprobs=True, **more)["choices"][0] for text, more in REQUESTS]
        for choice in choices:
            for call in choice["message"].get("tool_calls") or []:
                del call["id"]
        return choices, server.metrics(), server.log()


@pytest.fixture(scope="module")
def plain(roton, parrot):
    choices, metrics, _ = replies(roton, parrot / "parrot-Q4_K_M.gguf", "--draft", "off")
    assert metrics["roton_drafted_tokens_total"] == 0
    return choices


@pytest.mark.parametrize(
    ("method", "depth"), [("lookup", 1), ("lookup", 16), ("mtp", 1), ("mtp", 3), ("mtp", 8), ("auto", 4)]
)
def test_replies_equal_plain_decoding(roton, parrot, plain, method, depth):
    choices, metrics, log = replies(roton, parrot / "parrot-Q4_K_M.gguf", "--draft", method, "--draft-depth", depth)
    assert choices == plain
    assert 0 < metrics["roton_accepted_tokens_total"] < metrics["roton_drafted_tokens_total"]
    assert "drafts accepted" in log


@pytest.mark.parametrize(("depth", "leaves"), [(1, 3), (3, 8)])
def test_a_tree_gives_the_same_replies_in_fewer_steps(roton, parrot, plain, depth, leaves):
    chain = [parrot / "parrot-Q4_K_M.gguf", "--draft", "mtp", "--draft-depth", depth]
    choices, metrics, _ = replies(roton, *chain, "--draft-leaves", leaves)
    assert choices == plain
    assert metrics["roton_accepted_tokens_total"] > replies(roton, *chain)[1]["roton_accepted_tokens_total"]


@pytest.mark.parametrize("options", [["--draft", "mtp"], ["--draft", "lookup", "--draft-depth", 2]])
def test_leaves_that_cannot_be_drafted_are_refused(roton, tmp_path, options):
    model = checkpoints.write_folder(tmp_path, edit=add_predictor)
    result = run(roton, "run", model, "Hi", *options, "--draft-leaves", 2)
    assert result.returncode == 2 and "--draft-leaves needs --draft-depth, and MTP" in result.stderr


def add_predictor(_, tensors):
    """A copy of the last block, which has attention."""
    hidden, block = checkpoints.QWEN35.hidden, f"layers.{checkpoints.QWEN35.blocks - 1}."
    tensors.update(
        {f"mtp.layers.0.{name.split(block)[1]}": values for name, values in tensors.items() if block in name}
    )
    random = np.random.default_rng(1)
    tensors["mtp.fc.weight"] = random.normal(0, 0.05, (hidden, 2 * hidden)).astype(np.float32)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = random.normal(0, 0.1, hidden).astype(np.float32)


def run(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True)


def test_check_covers_the_predictor(roton, tmp_path):
    result = run(roton, "check", checkpoints.write_folder(tmp_path, edit=add_predictor), "--quick", "--threads", 1)
    assert result.returncode == 0 and "ok      with the model's own drafts" in result.stdout, result.stdout


def test_a_broken_predictor_is_left_out(roton, tmp_path):
    def add_broken_predictor(config, tensors):
        add_predictor(config, tensors)
        del tensors["mtp.norm.weight"]

    model = checkpoints.write_folder(tmp_path, edit=add_broken_predictor)
    bench = [roton, "bench", model, "--prompt", 4, "--generate", 4, "--threads", 1, "--draft"]
    result = run(*bench, "auto")
    assert result.returncode == 0 and "predictor is not used" in result.stderr and "mtp.norm.weight" in result.stderr
    result = run(*bench, "mtp")
    assert result.returncode == 2 and "--draft mtp needs" in result.stderr


@pytest.mark.parametrize("own", [FIRST, SECOND], ids=["DFlash", "DFlash2"])
def test_check_covers_a_block_drafter(roton, tiny_model, tmp_path, own):
    result = run(roton, "check", tiny_model, "--draft", write_drafter(tmp_path / "d", own), "--quick", "--threads", 1)
    assert result.returncode == 0 and "ok      with the block drafter" in result.stdout, result.stdout


def test_a_served_reply_is_the_same_with_a_block_drafter(roton, tiny_model, tmp_path):
    drafter, choices = write_drafter(tmp_path / "d", SECOND), []
    for options in (["off"], [drafter], [drafter, "--draft-depth", 7]):
        with Server(roton, tiny_model, "--context", 1024, "--draft", *options) as server:
            choices.append(server.chat("Hello", max_tokens=80, logprobs=True, ignore_eos=True, **SAMPLED)["choices"])
            drafted = server.metrics()["roton_drafted_tokens_total"]
    assert choices[0] == choices[1] == choices[2] and drafted > 200


@pytest.mark.parametrize(
    ("own", "settings", "cause"),
    [
        (FIRST, {"hidden_size": 512}, "hidden size of 512"),
        (FIRST, {"num_target_layers": 64}, "model of 64 layers"),
        (FIRST | {"target_layer_ids": [0, 4]}, {}, "among the model's 4"),
        (FIRST | {"mask_token_id": 272}, {}, "mask_token_id"),
        (FIRST | {"output_multiplier": 2}, {}, "output_multiplier"),
        (FIRST, {"dflash_config": {}}, "not a DFlash drafter"),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused(roton, tiny_model, tmp_path, own, settings, cause):
    result = run(roton, "bench", tiny_model, "--draft", write_drafter(tmp_path / "d", own, **settings))
    assert result.returncode == 1 and cause in result.stderr and "the drafter" in result.stderr


@pytest.mark.parametrize("drafter", ["llama", "qwen3.5-moe", "nemotron-h", "lfm2", "gemma4-small", "glm4-moe-lite"])
def test_a_model_that_drafts_for_itself_is_always_right(roton, tmp_path, drafter):
    """So its keys and states are the model's, after accepted drafts and from a cached prefix too."""
    model = MODELS[drafter].write(tmp_path / "model")
    checkpoints.write_tokenizer(model)
    options = ["--quantize", "q8", "--context", 1024, "--draft", model, "--draft-depth", 3]
    with Server(roton, model, *options, "--backend", "cpu") as server:
        for prompt in QUESTION * 3, QUESTION * 3:
            reply = server.chat(prompt, max_tokens=21, ignore_eos=True, temperature=1, top_k=0, top_p=1, seed=5)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
        assert server.metrics()["roton_accepted_tokens_total"] == server.metrics()["roton_drafted_tokens_total"] > 20


@pytest.mark.parametrize(("model", "drafter", "padding"), [("LLAMA", "QWEN35", 32), ("QWEN35", "QWEN3", -8)])
def test_check_covers_a_draft_model_of_another_family_and_padding(roton, tmp_path, model, drafter, padding):
    shape = getattr(checkpoints, drafter)
    drafter = checkpoints.write_folder(tmp_path / "drafter", replace(shape, vocabulary=shape.vocabulary + padding))
    model = checkpoints.write_folder(tmp_path / "model", getattr(checkpoints, model))
    result = run(roton, "check", model, "--draft", drafter, "--quick", "--threads", 1)
    assert result.returncode == 0 and "ok      with the draft model" in result.stdout, result.stdout + result.stderr


def test_a_draft_model_runs_on_the_gpu(roton_emulated, tmp_path):
    """The device passes its guesses on, so they are right only if each reaches its own sequence and position."""
    model = checkpoints.write_gguf(tmp_path / "model.gguf", replace(checkpoints.LLAMA, blocks=1), "Q8_0")
    with Server(roton_emulated, model, "--context", 256, "--draft", model, "--draft-depth", 2) as gpu:
        gpu.chat("Hi", max_tokens=7, ignore_eos=True, temperature=1, seed=1, n=2)
        assert gpu.metrics()["roton_accepted_tokens_total"] == gpu.metrics()["roton_drafted_tokens_total"] > 1


def test_a_tree_runs_on_the_gpu(roton_emulated, tmp_path):
    """At this temperature the random numbers decide much, so another model of noise has the right token near its top.
    The device passes the runners-up on, so the reply is the same only if each leaf ran with its own token."""
    shape = replace(checkpoints.LLAMA, blocks=1)
    model = checkpoints.write_gguf(tmp_path / "model.gguf", shape, "Q8_0")
    chain = ["--draft", checkpoints.write_gguf(tmp_path / "drafter.gguf", shape, "Q8_0", seed=1), "--draft-depth", 2]
    choices, accepted = [], []
    for options in chain, [*chain, "--draft-leaves", 6]:
        with Server(roton_emulated, model, "--context", 256, *options) as gpu:
            settings = {"temperature": 2, "top_k": 0, "top_p": 1, "seed": 1, "presence_penalty": 1}
            choices.append(gpu.chat("Hi", max_tokens=12, ignore_eos=True, logprobs=True, **settings)["choices"])
            accepted.append(gpu.metrics()["roton_accepted_tokens_total"])
    assert choices[0] == choices[1] and accepted[1] > accepted[0]


def test_a_draft_model_with_other_tokens_is_refused(roton, tmp_path):
    model, drafter = (checkpoints.write_folder(tmp_path / name, checkpoints.LLAMA) for name in ("model", "drafter"))
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = run(roton, "run", model, "Hi", "--draft", drafter)
    assert result.returncode == 1 and f"its token {ids['b']} is not the model's" in result.stderr

    larger = checkpoints.write_folder(tmp_path / "larger", replace(checkpoints.LLAMA, vocabulary=4096))
    result = run(roton, "bench", model, "--draft", larger)
    assert result.returncode == 1 and "it has 4096 tokens" in result.stderr and "the drafter" in result.stderr
