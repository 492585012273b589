#!/usr/bin/env python3
"""Times a model's own replies over HTTP with each way of drafting, greedy and sampled, and checks that they are equal.

Small models repeat themselves, which flatters lookup; draft_replay gives the figures for real text.
"""

import argparse
import json
import time
from pathlib import Path

from serving import Client, serving

QUESTIONS = [
    "Write a C function that reverses a string, then explain it.",
    "Write a Python class for a bounded queue.",
    "Explain how a hash table works.",
    "What should a good commit message say?",
]


def ask_all(server: Client, temperature: float) -> tuple[list[object], dict[str, float]]:
    before, start = server.metrics(), time.monotonic()
    body = {"temperature": temperature, "seed": 1, "max_tokens": 200}
    replies: list[object] = [
        server.post("/v1/chat/completions", {**body, "messages": [{"role": "user", "content": text}]})["choices"]
        for text in QUESTIONS
    ]
    seconds, after = time.monotonic() - start, server.metrics()
    tokens, accepted = (
        after[name] - before[name] for name in ("roton_generated_tokens_total", "roton_accepted_tokens_total")
    )
    return replies, {"tokens_a_step": round(tokens / (tokens - accepted), 2), "tps": round(tokens / seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--drafts", default="lookup,auto")
    options = parser.parse_args()

    plain: dict[float, tuple[list[object], dict[str, float]]] = {}
    for method in ["off", *options.drafts.split(",")]:
        command = [options.build / "roton", "serve", options.model, "--backend", options.backend, "--draft", method]
        with serving([*command, "--cache-memory", 0]) as server:
            for temperature in (0, 0.7):
                replies, figures = ask_all(server, temperature)
                plain_replies, plain_figures = plain.setdefault(temperature, (replies, figures))
                assert replies == plain_replies
                speed_up = round(figures["tps"] / plain_figures["tps"], 2)
                print(json.dumps({"draft": method, "temperature": temperature, **figures, "speed_up": speed_up}))


if __name__ == "__main__":
    main()
