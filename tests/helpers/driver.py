"""Talks to a program in tests/drivers that answers each line of JSON with one of its own."""

import json
import subprocess
from pathlib import Path
from typing import Any


class Driver:
    def __init__(self, *command: str | Path) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.communicate(timeout=30)
        assert self.process.returncode == 0

    def __call__(self, **request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(request, ensure_ascii=False).encode(errors="surrogateescape") + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())
