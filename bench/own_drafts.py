#!/usr/bin/env python3
"""Times a model's own replies over HTTP with each way of drafting, greedy and sampled, and checks that they are equal.

Small models repeat themselves, which flatters lookup; draft_replay gives the figures for real text.
"""

import argparse
import itertools
import json
import time
from contextlib import ExitStack
from pathlib import Path

from serving import Client, serving

QUESTIONS = [
    "Write a C function that reverses a string, then explain it.",
    "Write a Python class for a bounded queue.",
    "Explain how a hash table works.",
    "What should a good commit message say?",
]


def ask(server: Client, question: str, temperature: float, seed: int) -> tuple[object, float]:
    """Return the reply and its seconds."""
    body = {"temperature": temperature, "seed": seed, "max_tokens": 200}
    start = time.monotonic()
    reply = server.post("/v1/chat/completions", {**body, "messages": [{"role": "user", "content": question}]})
    return reply["choices"], time.monotonic() - start


def compare(servers: dict[str, Client], temperature: float, rounds: int) -> None:
    """Each question goes to the servers in turn, so that all meet the same changes in the machine's speed."""
    before = {method: server.metrics() for method, server in servers.items()}
    seconds = dict.fromkeys(servers, 0.0)
    for seed, question in itertools.product(range(rounds), QUESTIONS):
        replies = {}
        for method, server in servers.items():
            replies[method], taken = ask(server, question, temperature, seed)
            seconds[method] += taken
            assert replies[method] == replies["off"]
    for method, server in servers.items():
        after = server.metrics()
        tokens, accepted = (
            after[name] - before[method][name]
            for name in ("roton_generated_tokens_total", "roton_accepted_tokens_total")
        )
        figures = {
            "tokens_a_step": round(tokens / (tokens - accepted), 2),
            "tps": round(tokens / seconds[method], 1),
            "speed_up": round(seconds["off"] / seconds[method], 2),
        }
        print(json.dumps({"draft": method, "temperature": temperature, **figures}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--drafts", default="lookup,auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    command = [options.build / "roton", "serve", options.model, "--backend", options.backend, "--cache-memory", 0]
    with ExitStack() as stack:
        methods = ["off", *options.drafts.split(",")]
        servers = {method: stack.enter_context(serving([*command, "--draft", method])) for method in methods}
        for server in servers.values():
            ask(server, QUESTIONS[0], 0, 0)  # untimed, since memory is slow the first time that it is touched
        for temperature in (0, 0.7):
            compare(servers, temperature, options.rounds)


if __name__ == "__main__":
    main()
