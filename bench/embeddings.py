#!/usr/bin/env python3
"""Embed passages of mixed length on the CPU with Roton, llama.cpp and sentence-transformers, and print a table.

The passages are cut from the help topics that come with Python. Both servers get them in one request to /v1/embeddings,
and sentence-transformers runs in this process. The engines take turns, and each figure is the best of the rounds, since
other programs can only slow a run down. The last column compares each vector with that of the first line.
"""

import argparse
import base64
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from serving import serving
from tokenizers import Tokenizer

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def make_passages(folder: Path, count: int, longest: int) -> tuple[list[str], int]:
    """Returns them and their tokens. Lengths are spread evenly from 8 tokens up, and none needs cutting."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]
    passages = []
    for _ in range(count):
        length, start = rng.randint(8, longest), rng.randrange(len(words) - longest)
        text = " ".join(words[start : start + length])
        passages.append(text[: tokenizer.encode(text).offsets[length - 2][1]])
    return passages, sum(len(encoding) for encoding in tokenizer.encode_batch(passages))


def served(servers: ExitStack, command: list[object]) -> Embed:
    client = servers.enter_context(serving(command))

    def embed(texts: list[str]) -> Vectors:
        reply = client.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        return np.stack([np.frombuffer(base64.b64decode(e["embedding"]), np.float32) for e in reply["data"]])

    return embed


def llama_cpp(servers: ExitStack, args: argparse.Namespace, file: Path, rows: int) -> Embed:
    slots = max(rows // 64, 1)
    command = [args.llama_server, "-m", file, "--embeddings", "-t", args.threads, "-tb", args.threads]
    return served(servers, [*command, "-b", rows, "-ub", rows, "-np", slots, "-c", slots * 512, "--cache-ram", 0])


def sentence_transformers(args: argparse.Namespace, size: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.threads)
    model = SentenceTransformer(str(args.folder), device="cpu")
    return lambda texts: np.asarray(model.encode(texts, batch_size=size))


def start_engines(servers: ExitStack, args: argparse.Namespace) -> dict[str, Embed]:
    engines = {}
    for model in args.gguf or [args.folder]:
        command = [args.roton, "serve", model, "--backend", "cpu", "--threads", args.threads]
        engines[f"Roton, {model.name}"] = served(servers, command)
        for rows in args.llama_batches if args.llama_server and args.gguf else []:
            engines[f"llama.cpp, {model.name}, batches of {rows} tokens"] = llama_cpp(servers, args, model, rows)
    for size in args.torch_batches:
        engines[f"sentence-transformers, batches of {size}"] = sentence_transformers(args, size)
    return engines


def measure(embed: Embed, passages: list[str]) -> tuple[float, Vectors]:
    embed(passages[:16])
    start = time.perf_counter()
    vectors = embed(passages)
    return time.perf_counter() - start, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an embedder, such as all-MiniLM-L6-v2")
    parser.add_argument("gguf", type=Path, nargs="*", help="conversions of it, for Roton and llama.cpp")
    parser.add_argument("--roton", type=Path, default="build/roton")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-batches", type=int, nargs="+", default=[256, 512, 2048])
    parser.add_argument("--torch-batches", type=int, nargs="*", default=[8, 32], help="none leaves that peer out")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--longest", type=int, default=250, help="in tokens")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    passages, tokens = make_passages(args.folder, args.passages, args.longest)
    with ExitStack() as servers:
        engines = start_engines(servers, args)
        rounds = [[measure(embed, passages) for embed in engines.values()] for _ in range(args.rounds)]

    print(f"{len(passages)} passages, {tokens} tokens, {args.threads} threads\n")
    print("| Engine | Seconds | Tokens a second | Least cosine |\n|---|---|---|---|")
    for name, results in zip(engines, zip(*rounds, strict=True), strict=True):
        seconds, cosines = min(seconds for seconds, _ in results), (results[0][1] * rounds[0][0][1]).sum(1)
        print(f"| {name} | {seconds:.2f} | {tokens / seconds:,.0f} | {cosines.min():.6f} |")


if __name__ == "__main__":
    main()
