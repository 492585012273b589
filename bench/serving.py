"""Runs Roton's server, or a peer's, on loopback for a benchmark."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    def __init__(self, port: int, pid: int) -> None:
        self.pid = pid
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path) as response:
            return str(response.read().decode())

    def send(self, path: str, body: dict[str, Any] | bytes) -> bytes:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request) as response:
            return bytes(response.read())

    def post(self, path: str, body: dict[str, Any] | bytes) -> dict[str, Any]:
        return dict(json.loads(self.send(path, body)))

    def metrics(self) -> dict[str, float]:
        lines = (line.rsplit(" ", 1) for line in self.get("/metrics").splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in lines}

    def is_ready(self) -> bool:
        try:
            self.get("/health")
        except urllib.error.URLError:
            return False
        return True


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Client]:
    """Adds --port to the command. The server is stopped with SIGTERM, as a user would stop it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            client = Client(port, process.pid)
            while not client.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"the server did not start:\n{log.read()}")
                time.sleep(0.05)
            yield client
        finally:
            process.terminate()
            process.wait()
