"""Models and servers that several test files share."""

from dataclasses import replace

import pytest
from helpers import checkpoints
from helpers.server import Server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights and a byte tokenizer: quick, and it needs no download."""
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    checkpoints.write_gguf(path, replace(checkpoints.QWEN35, context=65536), "Q8_0")
    return path


@pytest.fixture(scope="session")
def parrot_server(roton, parrot):
    with Server(roton, parrot / "parrot-Q4_K_M.gguf", "--context", 16384, "--cache-memory", "512M") as server:
        yield server
