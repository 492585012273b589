"""Models that are larger than the GPU or than main memory, and keys in 8 bits."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import checkpoints
from helpers.logits import mean_kl, run_roton

TOKENS = np.random.default_rng(0).integers(0, 256, 80)
BLOCKS, EXPERTS, HIDDEN, WIDTH = 8, 16, 256, 512  # 12 MiB of experts a block


def add_experts(config, tensors):
    config |= {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": WIDTH, "norm_topk_prob": True}
    rng = np.random.default_rng(1)
    for name in [name for name in tensors if ".mlp." in name]:
        block, size = name.split(".mlp.")[0], tensors.pop(name).shape
        shapes = {name.replace("mlp.", f"mlp.experts.{i}."): size for i in range(EXPERTS)}
        for part, size in (shapes | {f"{block}.mlp.gate.weight": (EXPERTS, HIDDEN)}).items():
            tensors[part] = checkpoints.random_tensor(rng, "qwen3", part, size)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    shape = replace(checkpoints.QWEN3, blocks=BLOCKS, context=64)
    return checkpoints.write_folder(tmp_path_factory.mktemp("mixture"), shape, edit=add_experts)


def plan(build, model, gpu_mib, host_mib):
    command = [build / "tests/plan_placement", model, str(gpu_mib), str(host_mib)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_experts_leave_the_gpu_first(build, mixture):
    assert not any(plan(build, mixture, 4096, 4096).values())
    assert plan(build, mixture, 100, 4096) == {"host_expert_layers": 0, "cpu_layers": 2 * BLOCKS, "pages_experts": 0}
    assert plan(build, mixture, 100, 40)["pages_experts"] and plan(build, mixture, 0, 40)["pages_experts"]
    crowded = next(p for mib in range(700, 500, -4) if any((p := plan(build, mixture, mib, 4096)).values()))
    assert crowded["host_expert_layers"] and not crowded["cpu_layers"]


def test_a_dense_model_leaves_the_gpu_a_layer_at_a_time(build, tmp_path):
    model = checkpoints.write_folder(tmp_path, replace(checkpoints.LLAMA, blocks=4, ffn=2048, context=64))
    counts = [plan(build, model, mib, 4096)["cpu_layers"] for mib in range(556, 532, -1)]
    assert counts == sorted(counts) and counts[0] == 0 and counts[-1] == 8 and len(set(counts)) > 4


@pytest.mark.parametrize("quantize", [{}, {"quantize": "q8"}])
def test_experts_read_on_demand_give_the_same_bits(build, mixture, quantize):
    resident = run_roton(build, mixture, TOKENS, backend="cpu", **quantize)
    paged = run_roton(build, mixture, TOKENS, backend="cpu", chunk=3, host_memory=16 << 20, **quantize)
    assert np.array_equal(paged.logits, resident.logits) and paged.fingerprint == resident.fingerprint
    assert paged.weight_bytes < resident.weight_bytes / 4


def test_keys_in_8_bits_stay_close_and_exact(build, roton, tiny_model):
    divergence = mean_kl(*(run_roton(build, tiny_model, TOKENS, kv=bits).logits for bits in (16, 8)))
    assert 0 < divergence < 0.01
    subprocess.run([roton, "check", tiny_model, "--kv", "8", "--quick", "--threads", "1"], check=True)
