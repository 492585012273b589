"""Sampled replies from a served model, judged by the jsonschema library."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.chats import tool
from helpers.schemas import SCHEMAS
from helpers.server import Server
from jsonschema import Draft202012Validator

SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 160, "enable_thinking": False}


@pytest.fixture(scope="module")
def server(roton, parrot):
    with Server(roton, parrot / "parrot-Q4_K_M.gguf", "--context", 16384) as running:
        yield running


def sample(server, requests):
    """Each schema's name, with those of its choices that the token limit did not cut."""

    def ask(name):
        choices = server.chat("Describe it.", seed=1, **SAMPLING, **requests[name])["choices"]
        return [(name, choice["message"]) for choice in choices if choice["finish_reason"] != "length"]

    with ThreadPoolExecutor(4) as pool:
        return [pair for pairs in pool.map(ask, requests) for pair in pairs]


def test_replies_fit_their_schemas(server):
    def response_format(schema):
        return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}

    requests = {name: {"n": 10, "response_format": response_format(schema)} for name, schema in SCHEMAS.items()}
    replies = sample(server, requests)
    print(f"{len(replies)} of {10 * len(SCHEMAS)} replies ended")
    for name, message in replies:
        Draft202012Validator(SCHEMAS[name]).validate(json.loads(message["content"]))
    assert len(replies) >= 150


def test_calls_in_the_qwen35_form_fit_their_schemas(server):
    forced = {"n": 3, "tool_choice": "required", "parallel_tool_calls": False}
    requests = {name: {"tools": [tool("f", schema, strict=True)], **forced} for name, schema in SCHEMAS.items()}
    replies = sample(server, requests)
    print(f"{len(replies)} of {3 * len(SCHEMAS)} calls ended")
    for name, message in replies:
        Draft202012Validator(SCHEMAS[name]).validate(json.loads(message["tool_calls"][0]["function"]["arguments"]))
    assert len(replies) >= 25
