#!/usr/bin/env python3
"""Times a model's own replies over HTTP with each way of drafting, greedy and sampled, and checks that they are equal.

Small models repeat themselves, which flatters lookup; draft_replay gives the figures for real text. Each prompt is read
once before it is timed, so the figures are for decoding. Other options go to `roton serve`.
"""

import argparse
import itertools
import json
import shlex
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from serving import Client, serving

MODULE = """def load_scores(path):
    scores = {}
    with open(path) as f:
        for line in f:
            name, value = line.strip().split(",")
            scores.setdefault(name, []).append(float(value))
    return scores


def best_average(scores):
    averages = {name: sum(values) / len(values) for name, values in scores.items()}
    return max(averages, key=averages.get)
"""
TOOLS = (
    "You have these tools: write_file(path, content) and run(command). Reply only with calls, as in "
    '<tool_call>[{"name": "run", "arguments": {"command": "ls"}}]</tool_call>\n\n'
)
WORKLOADS = {
    "new code": [
        "Write a C function that reverses a linked list. Give only the code.",
        "Write a Python class for a bounded queue. Give only the code.",
    ],
    "prose": ["Explain how a hash table works.", "What should a good commit message say?"],
    "edit": [
        f"{MODULE}\nRewrite this with type annotations. Give only the code.",
        f"{MODULE}\nRewrite this so that it skips blank lines. Give only the code.",
    ],
    "tool call": [
        f"{TOOLS}Create primes.py, which prints the primes under 100, and run it.",
        f"{TOOLS}Create a Makefile that builds main.c with gcc, and run make.",
    ],
}
PEER = "llama.cpp"


def ask(server: Client, question: str, settings: dict[str, Any]) -> tuple[object, Counter[str]]:
    """Returns the reply, and its tokens, drafts and microseconds."""
    body = {**settings, "messages": [{"role": "user", "content": question}]}
    server.post("/v1/chat/completions", {**body, "max_tokens": 1})
    start = time.monotonic()
    reply = server.post("/v1/chat/completions", body)
    tally = Counter(tokens=reply["usage"]["completion_tokens"], microseconds=int(1e6 * (time.monotonic() - start)))
    tally.update(drafted=reply.get("timings", {}).get("draft_n", 0))
    tally.update(accepted=reply.get("timings", {}).get("draft_n_accepted", 0))
    return reply["choices"], tally


def drafts_so_far(server: Client) -> Counter[str]:
    metrics = server.metrics()
    return Counter({name: int(metrics[f"roton_{name}_tokens_total"]) for name in ("drafted", "accepted")})


def compare(servers: dict[str, Client], workload: str, temperature: float, options: argparse.Namespace) -> None:
    """Each question goes to the servers in turn, so that all meet the same changes in the machine's speed."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    own = [name for name in servers if not name.startswith(PEER)]
    before = {name: drafts_so_far(servers[name]) for name in own}
    for seed, question in itertools.product(range(options.rounds), WORKLOADS[workload]):
        settings = {"temperature": temperature, "seed": seed, "max_tokens": options.generate}
        replies = {}
        for name, server in servers.items():
            replies[name], tally = ask(server, question, settings | {"top_k": 40, "top_p": 0.95, "min_p": 0})
            totals[name] += tally
        assert all(replies[name] == replies["off"] for name in own)
    speeds = {name: 1e6 * total["tokens"] / total["microseconds"] for name, total in totals.items()}
    for name, total in totals.items():
        drafts = drafts_so_far(servers[name]) - before[name] if name in own else total
        figures = {
            "accepted": round(drafts["accepted"] / max(drafts["drafted"], 1), 2),
            "tokens_a_step": round(total["tokens"] / (total["tokens"] - drafts["accepted"]), 2),
            "tps": round(speeds[name], 1),
            "speed_up": round(speeds[name] / speeds["off"], 2),
        }
        print(json.dumps({"workload": workload, "temperature": temperature, "draft": name, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--drafts", default="lookup,auto", help="values of --draft, separated by commas")
    parser.add_argument("--peer", action="append", default=[], help="llama-server and its options, less the model")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--temperatures", default="0,0.7")
    parser.add_argument("--generate", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options, others = parser.parse_known_args()

    roton = [options.build / "roton", "serve", options.model, "--backend", options.backend, "--cache-disk", 0, *others]
    commands = {method: [*roton, "--draft", method] for method in ["off", *options.drafts.split(",")]}
    commands |= {f"{PEER} {i}": [*shlex.split(peer), "-m", options.model] for i, peer in enumerate(options.peer, 1)}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for server in servers.values():  # untimed, since memory is slow the first time that it is touched
            ask(server, "Tell a story.", {"max_tokens": 32})
        for workload, temperature in itertools.product(options.workloads.split(","), options.temperatures.split(",")):
            compare(servers, workload, float(temperature), options)


if __name__ == "__main__":
    main()
