"""Every request that real agents were recorded making gets a reply of its maker's types."""

import json

import pytest
from helpers.apis import READERS, read_reply
from helpers.server import Server

LIMITS = {"max_tokens": 24, "max_completion_tokens": 24, "max_output_tokens": 24}


@pytest.mark.parametrize("agent", ["claude-code", "codex", "pi", "qwen-code"])
def test_recorded_requests_are_served(roton, shared, parrot, agent):
    lines = (shared / "clients" / f"{agent}.jsonl").read_text(encoding="utf-8").splitlines()
    with Server(roton, parrot / "parrot-Q4_K_M.gguf") as server:
        for recorded in map(json.loads, lines):
            headers = {name: value for name, value in recorded["headers"].items() if name.lower() != "content-length"}
            response = server.request(recorded["path"], {**recorded["body"], **LIMITS}, headers)
            api = recorded["path"].split("?")[0]
            if api in READERS:
                reply = read_reply(api, response)
                assert reply.prompt_tokens and (reply.reasoning or reply.content or reply.calls or reply.cut)
            else:
                assert response.json()["input_tokens"] > 0
