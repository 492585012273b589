"""Each family on Vulkan, against what transformers gave. Without a GPU this runs on lavapipe, which is slow."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import embedders, towers
from helpers.embedders import EMBEDDERS, RERANKERS, TEXTS, embed, results
from helpers.families import MODELS
from helpers.logits import run_roton
from helpers.server import Server

pytestmark = pytest.mark.usefixtures("vulkan")

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
MAX_ERROR = 0.0025  # as on the CPU: only keys and values are rounded to 16 bits


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(build, tmp_path, name):
    folder, golden = MODELS[name].write(tmp_path / name), np.load(GOLDEN / f"logits/{name}.npz")
    logits = run_roton(build, folder, golden["tokens"], backend="vulkan").logits[golden["positions"]]
    assert (
        np.max(np.linalg.norm(logits - golden["logits"], axis=1) / np.linalg.norm(golden["logits"], axis=1)) < MAX_ERROR
    )


@pytest.mark.parametrize("name", MODELS)
def test_roton_check_passes(roton, tmp_path, name):
    if "GPU      none" in subprocess.check_output([roton, "doctor"], text=True):
        pytest.skip("lavapipe is too slow for this")
    command = [roton, "check", MODELS[name].write(tmp_path / name), "--quick", "--threads", "2", "--backend", "vulkan"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", EMBEDDERS | RERANKERS)
def test_embeddings_are_those_of_transformers(roton, tmp_path, name):
    """Here an encoder's keys and values are float16 too, so the bound is the one that CUDA has."""
    folder, golden = embedders.write(name, tmp_path), np.load(GOLDEN / "embeddings.npz")[name]
    with Server(roton, folder, "--backend", "vulkan") as server:
        assert (
            abs(results(server, name) - golden).max() < (5e-3 if "qwen" in name.lower() else 2.5e-3) * abs(golden).max()
        )
        if name in EMBEDDERS:
            assert np.array_equal(embed(server, TEXTS[1:2]), embed(server, TEXTS[:3])[1:2])


@pytest.mark.parametrize("name", towers.MODELS)
def test_a_tower_agrees_with_transformers(roton, tmp_path, name):
    options = ["--backend", "vulkan", "--context", 512, "--parallel", 1]
    with Server(roton, towers.MODELS[name](tmp_path / name), *options) as server:
        assert towers.distance(server, name, "several" if name == "gemma4" else "one") < 2 * towers.TOLERANCE
        assert re.search("encoded on .*, Vulkan, ", server.log())


def test_a_tower_whose_images_have_too_many_patches_runs_on_the_cpu(roton, tmp_path):
    options = ["--backend", "vulkan", "--image-tokens", "16k", "--context", 512, "--parallel", 1]
    with Server(roton, towers.MODELS["qwen3.5"](tmp_path / "model"), *options) as server:
        assert towers.distance(server, "qwen3.5", "one") < 2 * towers.TOLERANCE
        assert "Images are encoded on the CPU: " in server.log()


def test_a_draft_model_and_a_second_card_change_no_reply(roton, tmp_path):
    model = MODELS["llama"].write(tmp_path / "llama")

    def reply(*options):
        with Server(roton, model, "--backend", "vulkan", "--context", 128, "--parallel", 1, *options) as server:
            return server.chat("Count.", max_tokens=12, seed=1, logprobs=True)["choices"], server.log()

    alone, _ = reply("--draft", "off")
    drafted, _ = reply("--draft", model, "--draft-depth", 2)
    shared, log = reply("--draft", "off", "--devices", "0,0")
    assert drafted == alone == shared and "on 2 cards" in log
