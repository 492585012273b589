"""Two replicas behind HAProxy, as scripts/replicas starts them."""

import http.client
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from helpers.apis import LONG, system, user
from helpers.server import CHAT, Client, free_port, wait_until

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/replicas"


@pytest.fixture
def cluster(build, parrot, tmp_path):
    """The router's client, and a function that reads the log."""
    if not shutil.which("haproxy"):
        pytest.skip("needs haproxy")
    router, log = Client(free_port()), tmp_path / "log"
    options = ["--cache-dir", tmp_path / "cache", "--context", "16384", "--threads", "1"]
    environment = {**os.environ, "ROTON_BUILD": build, "ROTON_BIND": f"127.0.0.1:{router.port}"}

    def listening():
        assert script.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", router.port)) == 0

    with log.open("w") as stderr:
        script = subprocess.Popen(
            [SCRIPT, "2", parrot / "parrot-Q4_K_M.gguf", *options], env=environment, stderr=stderr
        )
    try:
        wait_until(listening)
        yield router, log.read_text
    finally:
        script.terminate()
    assert script.wait(60) == 0


def test_a_conversation_outlives_its_replica(cluster):
    router, log = cluster
    asked = []

    def ask(session, messages):
        """The completion, and the replica that made it."""
        body = {"messages": messages, "temperature": 0, "reasoning_effort": "none"}
        response = router.request(CHAT, body, {"session-id": session})
        assert response.status == 200, response.text
        asked.append(session)
        lines = wait_until(lambda: re.findall(r"\[(\d)\] /v1", log())[len(asked) - 1 :])
        return response.json(), lines[0]

    homes = {f"session {i}": ask(f"session {i}", [user("Say «Hi»")])[1] for i in range(12)}
    assert set(homes.values()) == {"0", "1"}

    messages = [system(LONG), user("Say «One»")]
    first, home = ask("session 0", messages)
    assert home == homes["session 0"]
    Client(int(re.search(rf"\[{home}\] Ready.*:(\d+)", log())[1])).wait_idle()
    in_flight = router.send(
        CHAT, {"messages": [user("Hi")], "ignore_eos": True, "stream": True}, {"session-id": "session 0"}
    )
    stream = in_flight.getresponse()
    os.kill(int(re.search(rf"replica {home} is process (\d+)", log())[1]), signal.SIGKILL)
    with pytest.raises(http.client.IncompleteRead):
        stream.read()

    second, refuge = ask("session 0", [*messages, first["choices"][0]["message"], user("Say «Two»")])
    assert refuge != home and second["choices"][0]["message"]["content"] == "Two"
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["prompt_tokens"] - 20


def test_a_request_that_a_dying_replica_took_is_sent_again(cluster):
    router, log = cluster
    body = {"messages": [user("Say «Hi»")], "temperature": 0, "reasoning_effort": "none", "user": "x" * 500_000}
    assert router.request(CHAT, body).status == 200
    home = wait_until(lambda: re.search(r"\[(\d)\] /v1", log()))[1]
    process = int(re.search(rf"replica {home} is process (\d+)", log())[1])
    os.kill(process, signal.SIGSTOP)  # the kernel still accepts its connections
    waiting = router.send(CHAT, body)
    time.sleep(0.3)
    os.kill(process, signal.SIGKILL)
    assert waiting.getresponse().status == 200
