#!/usr/bin/env python3
"""Print the GPU table of docs/performance.md for each model: `roton bench`, beside the card's copy bandwidth."""

import argparse
import json
import re
import subprocess
from pathlib import Path

LONG = 100_000


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def bench(build: Path, model: Path, kernels: list[str], measure: str, *options: object) -> list[float]:
    lines = output_of(build / "roton", "bench", model, "--backend", "cuda", "--json", *kernels, *options)
    return [float(json.loads(line)[measure]) for line in lines.splitlines()]


def figure(pattern: str, text: str, index: int = 0) -> float:
    return float(re.findall(pattern, text)[index])


def report(build: Path, model: Path, kernels: list[str], long: bool) -> None:
    steps = output_of(build / "gpu_step", model, *kernels, "1x1@0", "1x8@0")
    bandwidth, weights = figure(r"copies at (\d+)", steps), figure(r"([\d.]+) GB of weights", steps)
    one, eight = bench(build, model, kernels, "decode_tps", "--prompt", 0, "--requests", "1,8", "--repeat", 3)
    (prefill,) = bench(build, model, kernels, "prefill_tps", "--prompt", 2048, "--generate", 0, "--repeat", 3)
    rows = {
        "Decode": f"{one:,.0f} tokens/s, {one * weights / bandwidth:.0%} of the copy bandwidth",
        "Prefill of 2,048 tokens": f"{prefill:,.0f} tokens/s",
        "8 requests together": f"{eight:,.0f} tokens/s, {eight / one:.1f} times one",
        "A step of 8 rows against 1": f"{figure(r'([0-9.]+) ms', steps, 1) / figure(r'([0-9.]+) ms', steps):.2f} times",
    }
    if long:
        (deep,) = bench(build, model, kernels, "decode_tps", "--prompt", 0, "--depth", LONG, "--repeat", 3)
        (late,) = bench(build, model, kernels, "prefill_tps", "--prompt", 2048, "--generate", 0, "--depth", LONG)
        rows[f"Decode at depth {LONG:,}"] = f"{deep:,.0f} tokens/s, {deep / one:.0%} of depth 0"
        rows[f"Prefill at depth {LONG:,}"] = f"{late:,.0f} tokens/s, {late / prefill:.0%} of depth 0"
    print(steps.splitlines()[0])
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build with ROTON_TESTS on")
    parser.add_argument("models", type=Path, nargs="+", help="such as random_gguf.py writes")
    parser.add_argument("--kernels", help="force a GPU path")
    parser.add_argument("--long", action="store_true", help=f"also measure at depth {LONG:,}")
    args = parser.parse_args()
    for model in args.models:
        report(args.build.resolve(), model, ["--kernels", args.kernels] if args.kernels else [], args.long)


if __name__ == "__main__":
    main()
