"""A checkpoint of each family keeps its fingerprint and its bits, on which users' disk caches depend.

tests/golden/digests.txt says how to add a case. ROTON_TEST_BACKEND picks the back end.
"""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import checkpoints, drafters
from helpers.families import MODELS

ROOT = Path(__file__).resolve().parents[2]
SHAPES = {
    "llama": checkpoints.LLAMA,
    "qwen2": checkpoints.QWEN2,
    "qwen3": checkpoints.QWEN3,
    "qwen3.5": checkpoints.QWEN35,
}
DRAFTERS = {"dflash": drafters.FIRST, "dflash2": drafters.SECOND}
GGUF_TYPES = ["F32", "F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]

# A case is a file, then options of tests/drivers/check_digests.c.
CASES = [
    *MODELS,
    *(f"{name},quantize=q4" for name in ("llama", "qwen3-moe", "qwen3.5", "nemotron-h-moe")),
    *(f"{name},quantize=q8" for name in ("qwen3", "qwen3.5-moe", "nemotron-h")),
    *(f"{name},quantize=q4" for name in ("gemma4-moe", "gemma4-small", "gpt-oss")),
    "glm4-moe-lite,draft=mtp,quantize=q4,kv=8",
    *(f"{name},quantize=q4" for name in ("qwen3-next", "granite-moe", "lfm2-moe", "nemotron-h-latent")),
    "flash-next,draft=mtp",
    "flash-next,draft=mtp,quantize=q4,kv=8",
    "qwen3.5,draft=mtp",
    "qwen3.5,draft=mtp,kv=8",
    "qwen3.5,draft=mtp,kv=4",
    "qwen3.5-moe,draft=mtp",
    "qwen3.5-moe,draft=mtp,quantize=q4",
    *(f"{name}-BF16.gguf" for name in SHAPES),
    *(f"llama-{kind}.gguf" for kind in GGUF_TYPES),
    "qwen3.5-Q4_K.gguf",
    "qwen3.5-BF16.gguf,draft=dflash",
    "qwen3.5-BF16.gguf,draft=dflash2",
    "qwen3.5-BF16.gguf,draft=dflash2,quantize=q4,kv=8",
]

# Few and short, since the emulator is slow. In 1 GiB, the last three are split between the GPU and the CPU.
EMULATED_CASES = [
    "nemotron-h-moe,tokens=3",
    "qwen3.5-moe,draft=mtp,quantize=q4,tokens=6",
    "qwen3.5-moe,draft=mtp,quantize=q4,kernels=integer,tokens=6",
    "qwen3.5-moe,draft=mtp,quantize=q4,gpu-memory=1024,tokens=6",
    "qwen3.5-moe,draft=mtp,quantize=q4,gpu-memory=1024,kernels=hopper,tokens=6",
    "qwen3.5-BF16.gguf,draft=dflash2,quantize=q4,kv=8,gpu-memory=1024,kernels=hopper,tokens=12",
]


def written(folder, name):
    path = folder / name
    if path.exists():
        return path
    if name in MODELS:
        return MODELS[name].write(path)
    if name in DRAFTERS:
        return drafters.write_drafter(path, DRAFTERS[name])
    family, kind = path.stem.split("-")
    return checkpoints.write_gguf(path, SHAPES[family], kind, fused=kind == "Q4_K")


def arguments(folder, case):
    name, *options = case.split(",")
    words = [case, written(folder, name)]
    for option, value in (option.split("=") for option in options):
        words += [f"--{option}", written(folder, value) if value in DRAFTERS else value]
    return words


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.mark.parametrize("case", CASES)
def test_bits_are_the_golden_ones(build, folder, case):
    backend = os.environ.get("ROTON_TEST_BACKEND", "cpu")
    command = [build / "tests/check_digests", *arguments(folder, case), "--backend", backend]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="")
    if done.stdout.startswith("the CUDA back end takes"):
        pytest.skip(done.stdout)
    assert done.returncode == 0


@pytest.mark.parametrize("case", EMULATED_CASES)
def test_bits_on_the_emulated_gpu(build, folder, case):
    driver = build / "tests/check_digests_emulated"
    if not driver.exists():
        pytest.skip("the emulator is built only with CUDA, on x86, and without sanitizers")
    assert subprocess.run([driver, *arguments(folder, case), "--backend", "cuda"], cwd=ROOT).returncode == 0
