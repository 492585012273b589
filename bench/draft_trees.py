#!/usr/bin/env python3
"""Computes what drafting a tree of guesses would gain over a chain, from recorded guesses and measured costs.

    draft_trees.py record MODEL [--draft DRAFTER] > ranks.json
    draft_trees.py compare ranks.json --rows 1:1,8:1.08 --guesses 1:0.07
    draft_trees.py scripts ranks.json > scripts.json

A node of a tree is a path of ranks: (0, 1) is the drafter's second choice after its first. A step accepts the longest
path that the reply takes. Each shape is played over the recording, and the best tree is set against the best chain.
Both are fixed for a workload, and a tree takes the nodes that each rank's overall frequency makes likeliest.
"Leaves" are the trees that the engine drafts, and `scripts` has draft_replay play a recording through it.
"""

import argparse
import itertools
import json
import subprocess
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from own_drafts import WORKLOADS

Node = tuple[int, ...]
Reply = list[Node]  # for each position, the ranks of the tokens that follow it
DEPTH = 7
RUNNERS_UP = 3


def record(options: argparse.Namespace) -> None:
    def encode(text: str) -> list[int]:
        command = [options.build / "roton", "tokenize", options.model]
        return list(json.loads(subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout))

    def ranks(question: str, tenths: int) -> Reply:
        # A draft model's guess depends only on the text before it, so short drafts give all depths.
        drafts = ["--draft", options.draft, "--draft-depth", 2] if options.draft else ["--draft-depth", DEPTH]
        settings = ["--generate", options.generate, "--tenths", tenths, "--stop", *encode("<|im_end|>")]
        command = [options.build / "draft_ranks", options.model, *drafts, *settings]
        prompt = array("i", encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"))
        lines = subprocess.check_output(list(map(str, command)), input=prompt.tobytes()).splitlines()
        reply: Reply = []
        for path in itertools.dropwhile(lambda path: not path, (tuple(map(int, line.split())) for line in lines)):
            reply.append(path or reply[-1][1:])
        if options.draft:
            return [sum((path[:1] for path in reply[i : i + DEPTH]), ()) for i in range(len(reply))]
        return reply

    recording = {
        f"{name}, {'sampled' if tenths else 'greedy'}": [ranks(question, tenths) for question in questions]
        for name, questions in WORKLOADS.items()
        for tenths in (0, 7)
    }
    print(json.dumps(recording))


def growing_trees(replies: list[Reply], depth: int, width: int, forks: bool, nodes: int) -> Iterator[set[Node]]:
    guesses = [
        Counter(path[level] for reply in replies for path in reply if level < len(path)) for level in range(depth)
    ]
    tree: set[Node] = set()
    candidates: dict[Node, float] = {(): 1.0}
    while candidates and len(tree) <= nodes:
        node = max(candidates, key=lambda path: candidates[path])
        chance = candidates.pop(node)
        tree.add(node)
        if len(node) < depth and (forks or not any(node)):
            counts = guesses[len(node)]
            candidates |= {(*node, rank): chance * counts[rank] / max(counts.total(), 1) for rank in range(width)}
        yield set(tree)


def tokens_a_step(replies: list[Reply], tree: set[Node]) -> float:
    tokens = steps = 0
    for reply in replies:
        position = 0
        while position < len(reply):
            position += max(size + 1 for size in range(len(reply[position]) + 1) if reply[position][:size] in tree)
            steps += 1
        tokens += position
    return tokens / steps


def cost_at(costs: dict[int, float], rows: int) -> float:
    return float(np.interp(rows, list(costs), list(costs.values())))


def speed_up(replies: list[Reply], tree: set[Node], options: argparse.Namespace) -> float:
    """The drafter takes one step for each level, with a row for each node that has children."""
    parents = Counter(len(parent) for parent in {node[:-1] for node in tree if node})
    drafting = sum(cost_at(options.guesses, rows) for rows in parents.values())
    return tokens_a_step(replies, tree) / (cost_at(options.rows, len(tree)) + drafting)


def compare(options: argparse.Namespace) -> None:
    for name, recorded in json.loads(options.recording.read_text()).items():
        replies = [[tuple(path) for path in reply] for reply in recorded]
        figures = {}
        for kind, (width, forks) in {"chain": (1, False), "leaves": (1 + RUNNERS_UP, False), "tree": (8, True)}.items():
            nodes = max(options.rows) - 1
            shapes = [t for depth in range(1, DEPTH + 1) for t in growing_trees(replies, depth, width, forks, nodes)]
            figures[kind] = max((speed_up(replies, tree, options), len(tree)) for tree in shapes)
        chain, leaves, (tree, rows) = figures["chain"][0], figures["leaves"][0], max(figures.values())
        result = {"chain": round(chain, 2), "tree": round(tree, 2), "rows": rows, "gain": round(tree / chain - 1, 3)}
        result["gain_of_leaves"] = round(max(leaves / chain - 1, 0), 3)
        print(json.dumps({"workload": name, "tokens": sum(map(len, replies)), **result}))


def scripts(options: argparse.Namespace) -> None:
    """A workload's replies are joined, and played several times over. Any tokens will do."""
    workloads = {}
    for name, replies in json.loads(options.recording.read_text()).items():
        ranks = list(itertools.chain(*replies)) * options.times
        workloads[name] = [{"prompt": [2] * options.prompt, "reply": [2] * len(ranks), "ranks": ranks}]
    print(json.dumps(workloads))


def costs(text: str) -> dict[int, float]:
    return dict(sorted((int(rows), float(cost)) for rows, cost in (pair.split(":") for pair in text.split(","))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recorder, comparer = commands.add_parser("record"), commands.add_parser("compare")
    recorder.add_argument("model", type=Path, help="with the ChatML template")
    recorder.add_argument("--draft", help="a draft model, in place of the model's MTP head")
    recorder.add_argument("--generate", type=int, default=128)
    recorder.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    recorder.set_defaults(run=record)
    comparer.add_argument("recording", type=Path)
    comparer.add_argument("--rows", type=costs, required=True, help="the model's step, by its rows, in plain steps")
    comparer.add_argument("--guesses", type=costs, required=True, help="the drafter's, likewise")
    comparer.set_defaults(run=compare)
    scripter = commands.add_parser("scripts")
    scripter.add_argument("recording", type=Path)
    scripter.add_argument("--prompt", type=int, default=64, help="its tokens")
    scripter.add_argument("--times", type=int, default=2)
    scripter.set_defaults(run=scripts)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
