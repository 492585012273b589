#!/usr/bin/env python3
"""Writes the prompts and fixed replies that `draft_replay` plays, as token ids, from this repository and its history.

Each workload has eight scripts, one for each request:
rewrite    a file is in the prompt, and the reply is that file as a later commit changed it
new_code   a header is in the prompt, and the reply is the file that implements it
tool_call  the reply calls an edit tool with a commit's old and new lines, from a file in the prompt
prose      the reply is paragraphs of a page under docs/, and the prompt is its title
"""

import argparse
import itertools
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = 8
Script = tuple[str, str]


def git(*arguments: str) -> str:
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True, check=True).stdout


def edits() -> Iterator[tuple[str, str, str, str]]:
    """The oldest small changes to C files: the path, the text before and after, and the first hunk."""
    log = git("log", "--reverse", "--diff-filter=M", "--no-renames", "--numstat", "--format=%H", "--", "src/*.c")
    commit = ""
    for line in filter(None, log.splitlines()):
        if "\t" not in line:
            commit = line
            continue
        added, removed, path = line.split("\t")
        if 2 <= int(added) <= 20 and 1 <= int(removed) <= 20:
            hunk = re.split(r"^@@.*\n", git("show", "--format=", "-U6", commit, "--", path), flags=re.M)[1]
            yield path, git("show", f"{commit}~:{path}"), git("show", f"{commit}:{path}"), hunk


def side(hunk: str, sign: str) -> str:
    return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] in (" ", sign))


def rewrites() -> Iterator[Script]:
    """The reply starts a few lines above the first change, so that a run of any length meets it."""
    for path, before, after, hunk in edits():
        yield f"Update {path}, and give the whole file.\n```c\n{before}```", after[after.index(side(hunk, "+")) :]


def new_code() -> Iterator[Script]:
    for source in sorted((ROOT / "src").rglob("*.c"))[::7]:
        if source.with_suffix(".h").exists():
            yield f"Implement this header.\n```c\n{source.with_suffix('.h').read_text()}```", source.read_text()


def tool_calls() -> Iterator[Script]:
    for path, before, _, hunk in edits():
        arguments = {"path": path, "old_text": side(hunk, "-"), "new_text": side(hunk, "+")}
        parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
        call = f"<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>"
        yield f"<tool_response>\n{path}:\n{before}</tool_response>", f"I will make that change now.\n\n{call}"


def prose() -> Iterator[Script]:
    for page in sorted((ROOT / "docs").glob("*.md")):
        title, *paragraphs = page.read_text().split("\n\n")
        text = "\n\n".join(paragraph for paragraph in paragraphs if paragraph[:1].isalpha())
        for start in range(0, len(text) - 1000, 1000):
            yield f"Write about this: {title}", text[start : start + 1000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="for its tokenizer")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    options = parser.parse_args()

    def encode(text: str) -> list[int]:
        command = [options.build / "roton", "tokenize", options.model]
        return list(json.loads(subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout))

    def encode_script(prompt: str, reply: str) -> dict[str, list[int]]:
        chat = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        return {"prompt": encode(chat), "reply": encode(reply)}

    workloads = {"rewrite": rewrites(), "new_code": new_code(), "tool_call": tool_calls(), "prose": prose()}
    scripts = {
        name: [encode_script(*script) for script in itertools.islice(source, SCRIPTS)]
        for name, source in workloads.items()
    }
    print(json.dumps(scripts))


if __name__ == "__main__":
    main()
