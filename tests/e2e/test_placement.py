"""Models that are larger than the GPU or than main memory, and keys in 8 or 4 bits."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers import checkpoints
from helpers.commands import call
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


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    shape = replace(checkpoints.LLAMA, blocks=4, ffn=8192, context=64)
    return checkpoints.write_gguf(tmp_path_factory.mktemp("coded") / "model.gguf", shape, "Q8_0")


def plan(build, model, *gpu_mib, host_mib=4096, kernels="float", quantize="none"):
    """Only what is not 0."""
    command = [build / "tests/plan_placement", model, quantize, str(host_mib), kernels, *map(str, gpu_mib)]
    placement = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {name: value for name, value in placement.items() if value}


def test_experts_leave_the_gpu_first(build, mixture):
    assert not plan(build, mixture, 4096)
    assert plan(build, mixture, 100) == {"cpu_layers": 2 * BLOCKS}
    assert (
        plan(build, mixture, 100, host_mib=40)["pages_experts"] and plan(build, mixture, host_mib=40)["pages_experts"]
    )
    assert set(next(p for mib in range(700, 500, -4) if (p := plan(build, mixture, mib)))) == {"experts"}


def test_only_coded_experts_are_cached_and_only_if_main_memory_holds_them_all(build, mixture):
    def crowded(**options):
        return next(p for mib in range(700, 500, -2) if (p := plan(build, mixture, mib, kernels="integer", **options)))

    assert set(crowded()) == {"experts"}
    cached = crowded(quantize="q8")
    assert set(cached) == {"experts", "cached"} and 0.25 < cached["cached"] < 1
    assert "cached" not in crowded(quantize="q8", host_mib=8)


def test_a_dense_model_leaves_the_gpu_a_layer_at_a_time(build, tmp_path):
    model = checkpoints.write_folder(tmp_path, replace(checkpoints.LLAMA, blocks=4, ffn=2048, context=64))
    for kernels in ("float", "integer"):  # its weights are floats
        counts = [plan(build, model, mib, kernels=kernels).get("cpu_layers", 0) for mib in range(556, 532, -1)]
        assert counts == sorted(counts) and counts[0] == 0 and counts[-1] == 8 and len(set(counts)) > 4


def test_coded_networks_leave_the_gpu_before_projections_and_those_before_layers(build, coded):
    plans = [plan(build, coded, mib, kernels="integer") for mib in range(570, 534, -1)]
    kinds = [tuple(p) for p in plans]
    assert sorted(set(kinds), key=kinds.index)[:3] == [(), ("networks",), ("networks", "projections")]
    assert len({p["networks"] for p in plans if "networks" in p}) > 1 and plans[-1] == {"cpu_layers": 8}


def test_small_types_fit_a_gpu_by_their_files_size_on_the_integer_path(build, tmp_path):
    shape = replace(checkpoints.LLAMA, blocks=4, ffn=16384, context=64)
    model = checkpoints.write_gguf(tmp_path / "model.gguf", shape, "IQ2_XXS")
    least = {
        kernels: next(mib for mib in range(540, 600) if not plan(build, model, mib, kernels=kernels))
        for kernels in ("float", "integer")
    }
    assert least["float"] - least["integer"] == pytest.approx(model.stat().st_size / 2**20 * (4.44 / 2.06 - 1), abs=2)


def test_cards_take_layers_by_their_free_memory(build, coded):
    shares = [plan(build, coded, 1536, mib, kernels="integer") for mib in (800, 1536, 3536)]
    assert shares == [{"second_card": 2}, {"second_card": 4}, {"second_card": 6}]


def test_a_split_model_takes_the_integer_kernels_and_keeps_its_arithmetic(roton_emulated, tmp_path):
    model = checkpoints.write_gguf(tmp_path / "model.gguf", replace(checkpoints.LLAMA, context=64), "Q4_0")

    def report(*options):
        load = ["--prompt", 2, "--generate", 1, "--requests", 1, "--repeat", 1]
        done = call(roton_emulated, "bench", model, "--report", *load, *options)
        assert done.returncode == 0, done.stderr
        assert str(tmp_path) not in done.stdout
        return dict(re.findall(r"^\| (Runs on|Arithmetic) \| (.*) \|$", done.stdout, re.MULTILINE))

    alone, integer, split = report(), report("--kernels", "integer"), report("--devices", "0,0")
    assert "hopper kernels" in alone["Runs on"] and "integer kernels, on 2 cards" in split["Runs on"]
    assert split["Arithmetic"] == integer["Arithmetic"] != alone["Arithmetic"]
    assert "there is no GPU 1" in call(roton_emulated, "bench", model, "--devices", "0,1").stderr


@pytest.mark.parametrize("quantize", [{}, {"quantize": "q8"}])
def test_experts_read_on_demand_give_the_same_bits(build, mixture, quantize):
    resident = run_roton(build, mixture, TOKENS, backend="cpu", **quantize)
    paged = run_roton(build, mixture, TOKENS, backend="cpu", chunk=3, host_memory=16 << 20, **quantize)
    assert np.array_equal(paged.logits, resident.logits) and paged.fingerprint == resident.fingerprint
    assert paged.weight_bytes < resident.weight_bytes / 4


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.01), (4, 0.035)])
def test_narrow_keys_stay_close_and_exact(build, roton, tiny_model, bits, bound):
    divergence = mean_kl(*(run_roton(build, tiny_model, TOKENS, kv=own).logits for own in (16, bits)))
    assert 0 < divergence < bound
    subprocess.run([roton, "check", tiny_model, "--kv", str(bits), "--quick", "--threads", "1"], check=True)
