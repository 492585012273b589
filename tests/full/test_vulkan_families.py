"""Each family on Vulkan, against what transformers gave. Without a GPU this runs on lavapipe, which is slow."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import embedders
from helpers.embedders import EMBEDDERS, RERANKERS, TEXTS, embed, results
from helpers.families import MODELS
from helpers.logits import run_roton
from helpers.server import Server

pytestmark = pytest.mark.usefixtures("vulkan")

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
MAX_ERROR = 0.0025  # as on the CPU: only keys and values are rounded to 16 bits
REFUSED = {"flash-next", "qwen4", "qwen4-moe"}


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(build, tmp_path, name):
    folder, golden = MODELS[name].write(tmp_path / name), np.load(GOLDEN / f"logits/{name}.npz")
    if name in REFUSED:
        with pytest.raises(AssertionError, match="the Vulkan back end has no kernel"):
            run_roton(build, folder, golden["tokens"], backend="vulkan")
        return
    logits = run_roton(build, folder, golden["tokens"], backend="vulkan").logits[golden["positions"]]
    assert (
        np.max(np.linalg.norm(logits - golden["logits"], axis=1) / np.linalg.norm(golden["logits"], axis=1)) < MAX_ERROR
    )


@pytest.mark.parametrize("name", sorted(MODELS.keys() - REFUSED))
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


@pytest.mark.parametrize("layout", ["4_MIN_256", "6_ZERO_256", "8_ZERO_32"])
def test_cooperative_matrices_give_the_cpus_bits(build, layout):
    """Lavapipe 26 has them, and compiles each layout's kernel for a minute or more."""
    command = [build / "tests/test_vulkan", f"products/LAYOUT_{layout}", "matrix"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "cannot run the Vulkan kernels 'matrix'" in done.stdout + done.stderr:
        pytest.skip("the driver, or the glslc and headers of this build, predate cooperative matrices")
    assert done.returncode == 0 and "OK" in done.stdout, done.stdout + done.stderr
