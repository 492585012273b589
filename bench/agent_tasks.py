#!/usr/bin/env python3
"""Times whole tasks of recorded agents through HTTP, with one agent at a time and with all at once.

A task is the first session of a trace (see replay.py), with no pauses for tools. Each reply must call a tool, so it is
sampled under that tool's grammar, with the server's default sampling, and is cut at a fixed length. MODEL is from
random_gguf.py with --text. Its replies are noise, which no drafter can guess.
"""

import argparse
import json
import shlex
import statistics
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from replay import LIMIT_FIELDS, Request, read_trace
from serving import Client, serving

SESSION_REQUESTS = 5
CONTEXT = 32768  # for each agent


@dataclass
class Tally:
    seconds: float = 0
    tokens: int = 0
    refused: int = 0


def as_timed(request: Request, reply_tokens: int) -> Request:
    body = {key: value for key, value in request.body.items() if key not in ("temperature", "reasoning_effort")}
    body[LIMIT_FIELDS[request.path]] = reply_tokens
    body["tool_choice"] = {"type": "any"} if request.path == "/v1/messages" else "required"
    for key in "thinking", "output_config", "reasoning":
        body.pop(key, None)
    return Request(request.path, body, request.tokens)


def generate(server: Client, request: Request) -> int:
    """Noise sometimes completes a short call. The request is then sent again for the tokens that are missing."""
    limit, tokens = LIMIT_FIELDS[request.path], 0
    while tokens < request.body[limit]:
        usage = server.post(request.path, {**request.body, limit: request.body[limit] - tokens})["usage"]
        tokens += usage.get("completion_tokens") or usage["output_tokens"]
    return tokens


def run_task(server: Client, requests: list[Request], is_peer: bool) -> Tally:
    """A request that the peer refuses is sent again as tokens, with no grammar. Its first try is not timed."""
    tally = Tally()
    for request in requests:
        start = time.monotonic()
        try:
            tally.tokens += generate(server, request)
        except urllib.error.HTTPError:
            if not is_peer:
                raise
            start, tally.refused = time.monotonic(), tally.refused + 1
            plain = {"prompt": request.tokens, "n_predict": request.body[LIMIT_FIELDS[request.path]]}
            tally.tokens += server.post("/completion", plain)["tokens_predicted"]
        tally.seconds += time.monotonic() - start
    return tally


def measure(engine: str, command: list[object], tasks: list[list[Request]], agents: int) -> None:
    """The server is new, so it has cached nothing."""
    with serving(command) as server, ThreadPoolExecutor(agents) as pool:
        server.post("/v1/completions", {"prompt": "Warm up. " * 200, "max_tokens": 8})
        tallies = list(pool.map(partial(run_task, server, is_peer=engine != "roton"), tasks))
    figures = {
        "seconds_a_task": round(statistics.mean(tally.seconds for tally in tallies), 2),
        "each": [round(tally.seconds, 2) for tally in tallies],
        "generated": sum(tally.tokens for tally in tallies),
        "refused": sum(tally.refused for tally in tallies),
    }
    print(json.dumps({"engine": engine, "agents": agents, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--peer", help="llama-server and its options, less the model, the slots and the context")
    parser.add_argument("--agents", type=int, help="how many run at once (default: one, and then all)")
    parser.add_argument("--reply-tokens", type=int, default=200)
    options = parser.parse_args()
    options.build = options.build.resolve()

    sessions = (read_trace(trace, options.build, options.model)[:SESSION_REQUESTS] for trace in options.traces)
    tasks = [[as_timed(request, options.reply_tokens) for request in session] for session in sessions]
    print(json.dumps({"longest_prompts": [len(task[-1].tokens) for task in tasks]}))
    roton = [options.build / "roton", "serve", options.model, "--context", CONTEXT, "--cache-disk", 0, "--think", "off"]
    for agents in [options.agents] if options.agents else sorted({1, len(tasks)}):
        measure("roton", roton, tasks, agents)
        if options.peer:
            slots = ["-np", len(tasks), "-c", CONTEXT * len(tasks), "--reasoning", "off"]
            measure("llama.cpp", [*shlex.split(options.peer), "-m", options.model, *slots], tasks, agents)


if __name__ == "__main__":
    main()
