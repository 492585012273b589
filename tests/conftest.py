"""Where the tests find the build, the models and the peer."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
os.environ["ROTON_CHECK_INVARIANTS"] = "1"  # every engine that a test starts asserts them
os.environ["ROTON_CONFIG"] = ""  # the developer's own settings file is not read


@pytest.fixture(scope="session", autouse=True)
def children_get_default_signals():
    """A child inherits a signal that nohup or `&` ignores, but not a handler that does nothing."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("ROTON_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def roton(build):
    return build / "roton"


@pytest.fixture(scope="session")
def roton_emulated(build):
    """The program, with an emulated GPU."""
    program = build / "tests/roton_emulated"
    if not program.exists():
        pytest.skip("the emulator is built only with CUDA, on x86, and without sanitizers")
    return program


@pytest.fixture(scope="session")
def vulkan(roton, tmp_path_factory):
    """Skips unless Vulkan has a device. A back end that has one names its kernels when it is asked for others."""
    from helpers import checkpoints

    model = tmp_path_factory.mktemp("vulkan") / "tiny.gguf"
    checkpoints.write_gguf(model, checkpoints.LLAMA, "Q8_0")
    command = [roton, "bench", model, "--backend", "vulkan", "--kernels", "none"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    if any(why in said for why in ("no Vulkan back end", "Vulkan's loader", "Vulkan cannot start", "no usable GPU")):
        pytest.skip(said.strip())
    assert "choose from plain" in said, said


@pytest.fixture(scope="session")
def sanitized(roton):
    return b"libasan" in roton.read_bytes()


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the optional test data in ../shared")
    return folder


@pytest.fixture(scope="session")
def parrot(shared):
    """A small trained model of the Qwen3.5 architecture: hf/, parrot-Q4_K_M.gguf and expected.json."""
    return shared / "parrot"


@pytest.fixture(scope="session")
def smollm():
    """The folder of a published Llama chat model."""
    from helpers.published import download_folder

    return download_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama_cpp():
    """llama.cpp's source tree, with its programs in build/bin."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("needs LLAMA_CPP, which scripts/test --full sets")
    return Path(os.environ["LLAMA_CPP"])


@pytest.fixture(scope="session")
def qwen35_text(shared, tmp_path_factory):
    """A folder with Qwen3.5's own tokenizer and template, and no weights."""
    from helpers.vocabularies import unpack_qwen35

    return unpack_qwen35(shared / "qwen35-text", tmp_path_factory.mktemp("qwen35-text"))
