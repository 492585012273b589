#!/usr/bin/env python3
"""Replays recorded agent traffic with no pauses, and counts the prompt tokens computed against the ideal.

The ideal computes each token beyond the longest prefix seen before, once. A trace is a .jsonl file whose lines hold a
request's "path" and "body". Replies are cut short, since the next recorded request holds the recorded reply anyway.

"ratio" counts the tokens that requests waited for. "ratio_with_idle" adds those that Roton prefilled between requests.
"""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
import urllib.error
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import Client, serving

REPLY_TOKENS = 320
LIMIT_FIELDS = {
    "/v1/chat/completions": "max_tokens",
    "/v1/messages": "max_tokens",
    "/v1/responses": "max_output_tokens",
}
PEER_CONTEXT = 65536
Counts = dict[str, int]


@dataclass
class Request:
    path: str
    body: dict[str, Any]
    tokens: list[int]


def recorded_requests(trace: Path) -> list[Request]:
    """Those that generate something, without their tokens."""
    requests = []
    for line in trace.read_text().splitlines():
        recorded = json.loads(line)
        path = recorded["path"].partition("?")[0]
        if path in LIMIT_FIELDS:
            dropped = ("stream_options", "max_completion_tokens")
            body = {key: value for key, value in recorded["body"].items() if key not in dropped}
            requests.append(
                Request(path, {**body, "stream": False, "temperature": 0, LIMIT_FIELDS[path]: REPLY_TOKENS}, [])
            )
    return requests


def read_trace(trace: Path, build: Path, model: Path) -> list[Request]:
    """Leaves out requests that Roton refuses, such as images for a text model."""
    requests = recorded_requests(trace)
    lines = "".join(json.dumps({"path": request.path, "body": request.body}) + "\n" for request in requests)
    rendered = subprocess.run([build / "prompt_tokens", model], input=lines, capture_output=True, text=True, check=True)
    for request, line in zip(requests, rendered.stdout.splitlines(), strict=True):
        request.tokens = json.loads(line).get("tokens", [])
    if not (taken := [request for request in requests if request.tokens]):
        raise RuntimeError(f"Roton takes none of the requests in {trace}: {rendered.stdout[:200]}")
    return taken


def against_ideal(prompts: list[list[int]], computed: float) -> Counts:
    ideal = 0
    for index, prompt in enumerate(prompts):
        ideal += len(prompt) - max((len(os.path.commonprefix([prompt, seen])) for seen in prompts[:index]), default=0)
    return {"requests": len(prompts), "ideal": ideal, "computed": int(computed)}


def replay_roton(parts: list[list[Request]], options: argparse.Namespace) -> Counts:
    """The server is restarted between the parts."""
    computed = idle = 0.0
    with tempfile.TemporaryDirectory() as cache:
        for part in parts:
            command = [options.build / "roton", "serve", options.model, "--threads", options.threads]
            with serving([*command, "--cache-dir", cache]) as server:
                for request in part:
                    server.post(request.path, request.body)
                metrics = server.metrics()
            assert metrics["roton_prompt_tokens_total"] == sum(len(request.tokens) for request in part)
            computed += metrics["roton_computed_tokens_total"]
            idle += metrics["roton_idle_tokens_total"]
    return {**against_ideal([request.tokens for part in parts for request in part], computed), "idle": int(idle)}


def replay_alone(requests: list[Request], options: argparse.Namespace) -> Counts:
    return replay_roton([requests], options)


def send_to_peer(server: Client, request: Request) -> bool:
    """Returns whether it took the request as recorded. If not, it gets the tokens that Roton made of it."""
    try:
        server.post(request.path, request.body)
    except urllib.error.HTTPError:
        server.post("/completion", {"prompt": request.tokens, "n_predict": REPLY_TOKENS, "temperature": 0})
        return False
    return True


def logged_prompt(server: Client, path: Path) -> list[int]:
    text = path.read_text()
    if not text.startswith("["):
        return list(server.post("/tokenize", {"content": text, "parse_special": True})["tokens"])
    return list(json.loads(text))


def replay_peer(requests: list[Request], options: argparse.Namespace) -> Counts:
    """It renders requests in its own way, so its ideal comes from its own prompts."""
    command = [options.llama_server, "-m", options.model, "-t", options.threads, "-c", PEER_CONTEXT, "--jinja"]
    with tempfile.TemporaryDirectory() as log, serving([*command, "--metrics", "--log-prompts-dir", log]) as server:
        taken = sum(send_to_peer(server, request) for request in requests)
        computed = server.metrics()["llamacpp:prompt_tokens_total"]
        prompts = [logged_prompt(server, path) for path in sorted(Path(log).iterdir())]
    assert len(prompts) == len(requests)
    return {**against_ideal(prompts, computed), "refused": len(requests) - taken}


def report(name: str, engine: str, counts: Counts) -> Counts:
    ratios = {"ratio": round(counts["computed"] / counts["ideal"], 4)}
    if "idle" in counts:
        ratios["ratio_with_idle"] = round((counts["computed"] + counts["idle"]) / counts["ideal"], 4)
    print(json.dumps({"trace": name, "engine": engine, **counts, **ratios}), flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--llama-server", type=Path, help="replay each trace on llama.cpp's server too")
    parser.add_argument("--runs", default="alone,interleaved,peer", help="which of these to do")
    options = parser.parse_args()
    runs = options.runs.split(",")

    traces = {trace.stem: read_trace(trace, options.build, options.model) for trace in options.traces}
    for run, engine, replay in (("alone", "roton", replay_alone), ("peer", "llama.cpp", replay_peer)):
        if run in runs and (run != "peer" or options.llama_server):
            results = [report(name, engine, replay(requests, options)) for name, requests in traces.items()]
            report("all", engine, {key: sum(result[key] for result in results) for key in results[0]})
    if "interleaved" in runs:
        mixed = [request for turn in itertools.zip_longest(*traces.values()) for request in turn if request]
        half = len(mixed) // 2
        report("interleaved, with a restart", "roton", replay_roton([mixed[:half], mixed[half:]], options))


if __name__ == "__main__":
    main()
