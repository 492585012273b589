#!/usr/bin/env python3
"""Projects the 27b's speed onto GeForce cards, from what its kernels execute on a Hopper card.

The counts in kernel_counts.json are of the code that those cards run (`--kernels portable-integer`). `--count` takes
them again, which needs Nsight Compute. The Hopper rows show how far the same formula is from the times measured there.
It leaves out that a GeForce card's L2 cache may be smaller, and that its power limit may hold it under its boost clock.
"""

import argparse
import csv
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

COUNTS = Path(__file__).with_name("kernel_counts.json")
STEPS = {"Decode": ("1x1@0", 1), "8 rows": ("1x8@0", 8), "Prefill": ("1x2048@0", 2048)}
COUNTED_LAYERS, LAYERS = 4, 64  # the 27b repeats every four blocks
METRICS = {
    "instructions": "smsp__inst_executed.sum",
    "integer_ops": "sm__ops_path_tensor_src_int8.sum",
    "float_ops": "sm__ops_path_tensor_src_fp16.sum",
    "bytes": "dram__bytes.sum",
    "blocks": "launch__grid_size",
    "threads": "launch__block_size",
    "registers": "launch__registers_per_thread",
    "shared": "launch__shared_mem_per_block_dynamic",
}

# These four were fitted to the Hopper card.
CLOCKS_TO_ISSUE = 1.3  # for an instruction, when a scheduler has warps enough
CLOCKS_ALONE = 4.0  # likewise, with a single warp
LAUNCH_SECONDS = 5e-6
READ_SHARE = 0.92  # of the nominal bandwidth


class Card(NamedTuple):
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: float
    shared_kib: int
    warps: int
    integer_ops: int  # that a multiprocessor does in a clock through mma.sync
    float_ops: int  # of float16, into float32


CARDS = {
    "RTX 3090": Card(82, 1.695, 936, 100, 48, 2048, 512),
    "RTX 4090": Card(128, 2.52, 1008, 100, 48, 2048, 512),
    "RTX 5090": Card(170, 2.41, 1792, 100, 48, 2048, 512),
    "H100": Card(132, 1.8, 3350, 228, 64, 5461, 2731),
    "H200": Card(132, 1.8, 4800, 228, 64, 5461, 2731),
}

Kernel = dict[str, float]


def kernel_seconds(kernel: Kernel, card: Card) -> float:
    """Tensor instructions are taken not to overlap with the others, as the Hopper card's times suggest."""
    warps = math.ceil(kernel["threads"] / 32)
    room = min(
        card.warps // warps, 2048 // (warps * kernel["registers"]), card.shared_kib * 1024 // (kernel["shared"] + 1024)
    )
    busy = min(card.multiprocessors, kernel["blocks"])
    scheduler_warps = min(max(room, 1), kernel["blocks"] / busy) * warps / 4
    clocks = kernel["instructions"] / 4 * max(CLOCKS_TO_ISSUE, CLOCKS_ALONE / scheduler_warps)
    clocks += kernel["integer_ops"] / card.integer_ops + kernel["float_ops"] / card.float_ops
    reading = kernel["bytes"] / (READ_SHARE * card.gigabytes_a_second * 1e9)
    return LAUNCH_SECONDS + max(reading, clocks / busy / (card.gigahertz * 1e9))


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def count_step(gpu_step: list[object], step: str) -> list[Kernel]:
    """Of the first step that it runs. The kernels between the embedding and the head's norm belong to the layers."""
    options = ["--csv", "--page", "raw", "--print-units", "base", "--clock-control", "none", "--launch-count", 64]
    lines = output_of("ncu", *options, "--metrics", ",".join(METRICS.values()), *gpu_step, step).splitlines()
    rows = list(csv.DictReader(line for line in lines if line.startswith('"')))[1:]
    names = [row["Kernel Name"] for row in rows]
    head = next(i for i, name in enumerate(names) if "score_kernel" in name) - 2
    end = next(i for i, name in enumerate(names) if i and "embed_kernel" in name)
    return [
        {name: float(row[metric].replace(",", "")) for name, metric in METRICS.items()}
        | {"calls": LAYERS // COUNTED_LAYERS if 0 < i < head else 1}
        for i, row in enumerate(rows[:end])
    ]


def count(gpu_step: Path, model: Path) -> None:
    path = ["--kernels", "portable-integer"]
    timed = output_of(gpu_step, model, *path, *(step for step, _ in STEPS.values()))
    with tempfile.TemporaryDirectory() as folder:
        short = Path(folder, "short.gguf")
        output_of(sys.executable, Path(__file__).with_name("random_gguf.py"), "27b", short, "--layers", COUNTED_LAYERS)
        steps = {name: count_step([gpu_step, short, *path], step) for name, (step, _) in STEPS.items()}
    measured = dict(zip(STEPS, map(float, re.findall(r"([\d.]+) ms", timed)), strict=True))
    tables = {name: [[round(value) for value in kernel.values()] for kernel in step] for name, step in steps.items()}
    card = next(name for name in CARDS if name in timed)
    counts = {"card": card, "milliseconds": measured, "columns": [*METRICS, "calls"], "steps": tables}
    COUNTS.write_text(json.dumps(counts).replace("[[", "[\n[").replace("], ", "],\n") + "\n")


def project() -> None:
    counts = json.loads(COUNTS.read_text())
    steps = {name: [dict(zip(counts["columns"], k, strict=True)) for k in counts["steps"][name]] for name in STEPS}
    step_bytes = sum(kernel["calls"] * kernel["bytes"] for kernel in steps["Decode"])

    def print_row(label: str, card: Card, seconds: dict[str, float]) -> None:
        share = step_bytes / seconds["Decode"] / (card.gigabytes_a_second * 1e9)
        print(
            f"| {label} | " + " | ".join(f"{STEPS[name][1] / seconds[name]:,.0f}" for name in STEPS), f"| {share:.0%} |"
        )

    print(f"| Tokens a second | {' | '.join(STEPS)} | Decode's share of the nominal bandwidth |\n|---|---|---|---|---|")
    for name, card in CARDS.items():
        if name.startswith("RTX") or name == counts["card"]:
            seconds = {step: sum(k["calls"] * kernel_seconds(k, card) for k in steps[step]) for step in STEPS}
            print_row(f"{name}, projected", card, seconds)
    measured = {step: milliseconds / 1000 for step, milliseconds in counts["milliseconds"].items()}
    print_row(f"{counts['card']}, measured", CARDS[counts["card"]], measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", nargs=2, type=Path, metavar=("GPU_STEP", "MODEL"), help="the program, and the 27b")
    args = parser.parse_args()
    if args.count:
        count(*args.count)
    project()


if __name__ == "__main__":
    main()
