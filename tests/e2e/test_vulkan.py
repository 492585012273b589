"""The whole program on Vulkan. Without a GPU that is lavapipe, a driver that runs on the CPU."""

import subprocess

import pytest
from helpers.server import Server

pytestmark = pytest.mark.usefixtures("vulkan")


def test_parrot_answers(roton, parrot):
    """It is a quantised hybrid, and its drafter guesses. The layers say nothing unless a rule is broken."""
    options = ["--backend", "Vulkan", "--context", 256, "--parallel", 1, "--draft-depth", 1]
    layers = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
    with Server(roton, parrot / "parrot-Q4_K_M.gguf", *options, env=layers, stdout=subprocess.PIPE) as server:
        reply = server.chat("Say «Hello, world!»", chat_template_kwargs={"enable_thinking": False}, max_tokens=20)
        assert reply["choices"][0]["message"]["content"] == "Hello, world!"
        assert ", Vulkan, " in server.log()
        assert server.stop() == 0
        assert b"VUID" not in server.process.communicate()[0]


def test_pipelines_are_kept_and_a_damaged_file_is_replaced(roton, tiny_model, tmp_path):
    def start():
        options = ["--backend", "vulkan", "--context", 64, "--cache-dir", tmp_path]
        with Server(roton, tiny_model, *options):
            return {file: file.stat().st_ino for file in (tmp_path / "pipelines").iterdir()}

    kept = start()
    assert kept and start() == kept
    for file in kept:
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    again = start()
    assert again.keys() == kept.keys() and all(again[file] != kept[file] for file in kept)


def test_auto_takes_no_software_driver(roton, tiny_model):
    with Server(roton, tiny_model, "--context", 64) as server:
        assert "llvmpipe" not in server.log()


@pytest.mark.parametrize("devices", ["99", "0,99"])
def test_a_missing_card_is_named(roton, tiny_model, devices):
    command = [roton, "bench", tiny_model, "--backend", "vulkan", "--devices", devices]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "no Vulkan device 99" in done.stderr, done.stderr
