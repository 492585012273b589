#!/usr/bin/env python3
"""Times replies that are sampled under a tool's grammar and streamed through HTTP, as a share of `roton bench`.

Each trace gives its first request with tools, which is sent as agent_tasks.py sends it. A reply's time is that of the
request less that of one for a single token, both with the prompt cached. `roton bench` decodes greedily at the same
depth. Neither drafts.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

from agent_tasks import CONTEXT, as_timed
from replay import LIMIT_FIELDS, Request, recorded_requests
from serving import Client, serving


def stream(server: Client, request: Request, limit: int) -> tuple[float, float]:
    """Returns the tokens and the seconds."""
    while (before := server.metrics())["roton_idle_prompts"]:
        time.sleep(0.01)
    start = time.monotonic()
    server.send(request.path, {**request.body, "stream": True, LIMIT_FIELDS[request.path]: limit})
    seconds = time.monotonic() - start
    return server.metrics()["roton_generated_tokens_total"] - before["roton_generated_tokens_total"], seconds


def read_prompt(server: Client, request: Request) -> int:
    """Returns its length. A few tokens follow it, since a GPU prepares each shape of step when it first meets it."""
    usage = server.post(request.path, {**request.body, LIMIT_FIELDS[request.path]: 16})["usage"]
    return int(usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0))


def decode_speed(server: Client, request: Request, reply_tokens: int, rounds: int) -> float:
    """Noise sometimes completes a short call, so it takes as many replies as give all the rounds' tokens."""
    tokens = seconds = 0.0
    while tokens < reply_tokens * rounds:
        first, whole = stream(server, request, 1), stream(server, request, reply_tokens + 1)
        tokens, seconds = tokens + whole[0] - first[0], seconds + whole[1] - first[1]
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--reply-tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    sessions = map(recorded_requests, options.traces)
    requests = [as_timed(next(r for r in session if r.body.get("tools")), options.reply_tokens) for session in sessions]
    roton, settings = options.build / "roton", ["--context", CONTEXT, "--cache-disk", 0, "--think", "off"]
    with serving([roton, "serve", options.model, *settings, "--draft", "off"]) as server:
        depths = ",".join(str(read_prompt(server, request)) for request in requests)
        speeds = [decode_speed(server, request, options.reply_tokens, options.rounds) for request in requests]
    load = ["--depth", depths, "--prompt", "0", "--generate", str(options.reply_tokens)]
    lines = subprocess.check_output([roton, "bench", options.model, "--json", *load], text=True).splitlines()
    for trace, speed, bench in zip(options.traces, speeds, map(json.loads, lines), strict=True):
        figures = {
            "http": round(speed, 1),
            "bench": bench["decode_tps"],
            "share": round(speed / bench["decode_tps"], 3),
        }
        print(json.dumps({"trace": trace.stem, "depth": bench["depth"], **figures}))


if __name__ == "__main__":
    main()
