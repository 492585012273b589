"""scripts/quickstart from an empty build folder to a streamed answer, on the CPU and against a mock hub."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import openai
import pytest
from helpers.checkpoints import write_gguf
from helpers.mock_hub import MockHub
from helpers.server import wait_until

ROOT = Path(__file__).resolve().parents[2]
QWENS = [f"unsloth/Qwen3.5-{size}B-GGUF" for size in (0.8, 2, 4, 9, 27)]


@pytest.fixture(scope="module")
def cpu_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DROTON_CUDA=OFF"], check=True, capture_output=True)
    return folder


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def quickstart(cpu_build, hub, tmp_path):
    """Yields a client, or None if the script ended, and what the script said. A stand-in reports a large GPU."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 81559\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ROTON_BUILD": str(cpu_build)} | hub.environment
    options = ["--port", "0", "--threads", "1", "--context", "512", "--cache-dir", tmp_path, "--cache-disk", "0"]

    @contextlib.contextmanager
    def quickstart(*model):
        log = tmp_path / "log"
        with log.open("w") as errors:
            process = subprocess.Popen(
                [ROOT / "scripts/quickstart", *model, *options], env=environment, cwd=tmp_path, stderr=errors
            )
        try:
            wait_until(lambda: process.poll() is not None or re.search(r"Ready in .*\n", log.read_text()), 1200)
            ready = re.search(r"Ready in .*:(\d+)\n", log.read_text())
            yield ready and openai.OpenAI(base_url=f"http://127.0.0.1:{ready[1]}/v1", api_key="none"), log.read_text()
        finally:
            process.terminate()
            process.wait(60)

    return quickstart


def ask(client, question):
    messages = [{"role": "user", "content": question}]
    chunks = list(
        client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=12, stream=True)
    )
    return chunks[0].model, "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_smollm2_answers_when_the_hub_refuses_qwen(quickstart, hub, smollm):
    hub.refusals |= dict.fromkeys(QWENS, (403,))
    hub.add_folder("HuggingFaceTB/SmolLM2-135M-Instruct", smollm)
    with quickstart() as (client, said):
        assert client, said
        assert "HTTP 403" in said and "serving SmolLM2 instead" in said
        assert "Paris" in ask(client, "What is the capital of France?")[1]


def test_a_gpu_without_nvcc_is_named_and_the_model_suits_the_cpu(quickstart, hub, tmp_path):
    weights = write_gguf(tmp_path / "tiny.gguf", matrix_type="Q4_K").read_bytes()
    hub.repositories |= {name: {"Qwen3.5-Q4_K_M.gguf": weights} for name in QWENS}
    with quickstart() as (client, said):
        assert client, said
        assert "no usable nvcc" in said and "27b" not in said and "SmolLM2" not in said
        assert "qwen3.5" in ask(client, "Hello")[0].lower()


def test_a_named_model_is_never_replaced(quickstart, hub, tmp_path):
    with quickstart("org/absent") as (client, said):
        assert not client and "not found on the hub" in said and "SmolLM2" not in said
    write_gguf(tmp_path / "my model.gguf")
    with quickstart("my model.gguf") as (client, said):
        assert client, said
