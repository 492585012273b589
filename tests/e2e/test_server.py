"""The HTTP server: refusals, access, clients that leave or stall, and stopping."""

import copy
import http.client
import json
import random
import signal
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import scripted
from helpers.apis import (
    APIS,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    TOOLS,
    ask,
    assistant,
    read_reply,
    request_body,
    result,
    user,
)
from helpers.server import CHAT, Response, Server, wait_until

COMPLETIONS = "/v1/completions"
HELLO = {"messages": [user("Hello")], "max_tokens": 2}
ENDLESS = {"messages": [user("Hello")], "ignore_eos": True}
CHUNKED = "Transfer-Encoding: chunked"
ORIGIN = "https://app.example"
PATTERNS = {
    "vscode-webview://*": "vscode-webview://1a2b",
    "http://localhost:*": "http://localhost:5173",
    "https://*.team.example:443/": "https://a.b.team.example",
    "http://10.1.*": "http://10.1.2.3",
}


@pytest.fixture(scope="module")
def server(roton, tiny_model):
    origins = [word for origin in [ORIGIN, *PATTERNS] for word in ("--allow-origin", origin)]
    with Server(roton, tiny_model, "--parallel", 1, "--cache-memory", "64M", *origins) as server:
        yield server


def begin_upload(server, headers):
    """A socket that has sent a request's headers, and none of its body."""
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode())
    return connection


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Response(response.status, response.headers, response.read().decode())


def metric(server, name):
    return server.metrics()[f"roton_{name}"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"", "invalid JSON"),
        (CHAT, b'{"messages": [', "invalid JSON at byte 14"),
        (CHAT, b"[]", "must be a JSON object"),
        (CHAT, b"[" * 1000, "nested deeper"),
        (CHAT, b"[" + b"{}," * 300_000 + b"{}]", "arrays and objects"),
        (CHAT, {}, "messages is required"),
        (CHAT, {"messages": "Hello"}, "messages must be an array"),
        (CHAT, {"messages": [user("a"), {"role": "wizard"}]}, "messages[1].role must be"),
        (CHAT, {"messages": [user(5)]}, "messages[0].content must be"),
        (CHAT, {"messages": [user([{"type": "text", "text": 5}])]}, "messages[0].content[0].text must be a string"),
        (CHAT, {**HELLO, "temperature": -1}, "temperature must be"),
        (CHAT, {**HELLO, "top_p": "high"}, "top_p must be"),
        (CHAT, {**HELLO, "max_tokens": 1.5}, "max_tokens must be"),
        (CHAT, {**HELLO, "n": 17}, "n must be"),
        (CHAT, {**HELLO, "stream": "yes"}, "stream must be"),
        (CHAT, {**HELLO, "stop": ["a"] * 65}, "stop[64]"),
        (CHAT, {**HELLO, "top_logprobs": 21}, "top_logprobs must be"),
        (CHAT, {**HELLO, "logit_bias": {"999999": 1}}, "logit_bias takes token ids"),
        (CHAT, {**HELLO, "tools": [{"type": "function", "function": {}}]}, "tools[0].function.name is required"),
        (CHAT, {**HELLO, "tools": [{"function": {"name": "f"}}] * 1025}, "at most 1024 tools"),
        (CHAT, {**HELLO, "tool_choice": "required"}, "tool_choice asks for a call"),
        (CHAT, {**HELLO, "response_format": {"type": "xml"}}, "response_format.type must be"),
        (CHAT, {**HELLO, "reasoning_effort": "heroic"}, "reasoning_effort must be"),
        (COMPLETIONS, {}, "prompt is required"),
        (COMPLETIONS, {"prompt": [1, 10**9]}, "prompt[1] must be"),
        (MESSAGES, {**HELLO, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        (RESPONSES, {}, "input is required"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0].type"),
        (OLLAMA, {**HELLO, "options": {"top_k": 1.5}}, "options.top_k must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, cause):
    response = server.request(path, body)
    error = response.json()["error"]
    assert response.status == 400
    assert cause in (error if path == OLLAMA else error["message"])


def test_what_has_one_reading_is_repaired(server):
    clean = server.chat("a\ufffdb", max_tokens=4)
    text = b'{"messages":[{"role":"User","content":"a%sb"}],"temperature":0,"max_tokens":4.0,"stop":null,"novel":1}'
    for body in text % b"\xff", text % b"\\ud800", b"\xef\xbb\xbf" + text % b"\\ufffd":
        assert server.post(CHAT + "?beta=true", body)["choices"] == clean["choices"]


def places(value):
    """Every (container, key) inside a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("api", APIS)
def test_a_value_of_any_type_anywhere_gets_an_answer_or_a_refusal(server, api):
    history = [user([{"type": "text", "text": "a"}]), assistant("b", "c", [("1", "read_file", {})]), result("1", "d")]
    body = request_body(api, history, TOOLS[:1], stop=["x"], stream=False, stream_options={}, chat_template_kwargs={})
    limits = {"max_tokens": 2, "max_output_tokens": 2, "options": {"num_predict": 2}}
    values = [None, True, -1, 1e300, "", "\0", [], [None], {}, {"type": 1}]
    generator = random.Random(1)
    for _ in range(80):
        mutant = copy.deepcopy(body)
        container, key = generator.choice(list(places(mutant)))
        container[key] = generator.choice(values)
        response = server.request(api, {**mutant, **limits})
        assert response.status in (200, 400) and response.events(), mutant


def test_wrong_paths_methods_and_sizes_are_refused_in_json(server):
    assert "/v1/nothing" in server.request("/v1/nothing").json()["error"]["message"]
    assert "/api/push" in server.request("/api/push", {}).json()["error"]
    wrong_method = server.request(CHAT)
    assert (wrong_method.status, wrong_method.headers["Allow"]) == (405, "POST")
    too_large = server.request(MESSAGES, b" " * (33 << 20))
    assert (too_large.status, too_large.json()["error"]["type"]) == (413, "request_too_large")


def test_a_path_may_be_joined_to_any_base_url(server):
    for path in (
        "/chat/completions",
        "//v1/chat/completions",
        "/v1//chat/completions/",
        "/v1/v1/messages",
        "/v1/api/chat",
    ):
        assert server.request(path, HELLO).status == 200, path
    for path in "/models", "/v1/models/", "/v1/health", f"{server.url}/v1/models?a=b":
        assert server.request(path).status == 200, path


def test_a_connection_serves_many_requests(server):
    connection = server.send("/v1/models", method="HEAD")
    assert connection.getresponse().read() == b""
    for stream in True, False, True:
        connection.request("POST", CHAT, iter([json.dumps({**HELLO, "stream": stream}).encode()]))
        assert b'"finish_reason":"length"' in connection.getresponse().read()
    connection.close()


def test_the_page_is_served_under_a_strict_policy(server):
    page, script = server.request("/"), server.request("/page/app.js")
    assert "<title>Roton" in page.text and "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert script.headers["Content-Type"].startswith("text/javascript")
    assert server.request("/page/absent.js").status == 404


def test_a_draft_is_computed_before_it_is_sent(server):
    typed = "A long question, " * 20
    tokens = server.post("/v1/draft", {"messages": [user(typed + "unfin")]})["tokens"]
    server.wait_idle()
    usage = server.chat(typed + "unfinished.", max_tokens=1)["usage"]
    assert len(typed) < tokens == usage["prompt_tokens_details"]["cached_tokens"]
    assert server.request("/v1/draft", {"messages": [assistant("a")]}).status == 400


def test_a_bias_steers_the_reply(server):
    [token] = server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "logit_bias": {"65": 100}})["choices"]
    assert (
        server.chat("Hello", max_tokens=3, logit_bias={"65": 100})["choices"][0]["message"]["content"]
        == token["text"] * 3
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://localhost.page.example"},
        {"Origin": ORIGIN + ".page.example"},
        {"Origin": "http://localhost.page.example:80"},
        {"Origin": "https://localhost:5173"},
        {"Origin": "https://otherteam.example"},
        {"Origin": "http://10.1.page.example"},
        {"Host": "page.example"},
        {"Host": "127.0.0.1.page.example"},
    ],
    ids=str,
)
def test_a_web_page_cannot_call_the_server(server, headers):
    before = metric(server, "prompt_tokens_total")
    for method in "POST", "OPTIONS":
        response = server.request(CHAT, HELLO if method == "POST" else None, headers, method)
        assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
    assert metric(server, "prompt_tokens_total") == before


def test_a_listed_origin_is_served_and_echoed(server):
    for origin in ORIGIN, server.url, *PATTERNS.values():
        response = server.request(CHAT, HELLO, {"Origin": origin})
        assert (response.status, response.headers.get_all("Access-Control-Allow-Origin")) == (200, [origin])
    preflight = server.request(CHAT, None, {"Origin": ORIGIN, "Access-Control-Request-Headers": "x-api-key"}, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    assert server.request(CHAT, HELLO, {"Host": "LOCALHOST:1"}).status == 200


@pytest.mark.parametrize("origin", ["app.example", "http://a*.example", "http://a.example,http://b.example"])
def test_an_origin_that_could_never_match_is_refused(roton, tiny_model, origin):
    command = [roton, "serve", tiny_model, "--port", "0", "--allow-origin", origin]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2 and origin in done.stderr


def test_a_key_is_demanded_in_either_header(roton, tiny_model):
    with Server(roton, tiny_model, env={"ROTON_API_KEY": "secret\r"}) as server:
        assert server.request("/health").status == 200
        assert server.request("/metrics").status == 401
        assert server.request(CHAT, HELLO, {"Authorization": "Bearer secre"}).status == 401
        assert server.request(MESSAGES, HELLO).json()["error"]["type"] == "authentication_error"
        assert server.request(CHAT, HELLO, {"Authorization": "bearer secret"}).status == 200
        assert server.request(MESSAGES, HELLO, {"x-api-key": "secret"}).status == 200

        for headers in "Content-Length: 60000000", "Content-Length: 9\r\nExpect: 100-continue", CHUNKED:
            with begin_upload(server, headers) as upload:
                assert read_response(upload).status == 401
        assert server.request(CHAT, b" " * (20 << 20)).status == 401  # a client that sends it all before it reads
        assert f"{CHAT}: refused with 401: the API key is missing" in server.log() and "secre" not in server.log()


def test_uploads_share_one_budget(server):
    large = json.dumps({**HELLO, "unused": "x" * 100_000}).encode()
    uploads = [begin_upload(server, f"Content-Length: {32 << 20}") for _ in range(8)]
    wait_until(lambda: server.request(CHAT, large).status == 503)
    with begin_upload(server, "Content-Length: 100000") as upload:
        assert read_response(upload).headers["Retry-After"] == "1"
    with pytest.raises(ConnectionError), begin_upload(server, CHUNKED) as upload:
        upload.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(large), large))
        read_response(upload)
    assert server.request(CHAT, HELLO).status == 200
    uploads.pop().close()
    wait_until(lambda: server.request(CHAT, large).status == 200)
    for upload in uploads:
        upload.close()


def test_parsed_json_shares_one_budget(server):
    heavy = {**ENDLESS, "stream": True, "unused": [[]] * 190_000}
    responses = [server.send(CHAT, heavy).getresponse() for _ in range(5)]
    assert [response.status for response in responses] == [200] * 4 + [503]
    for response in responses:
        response.close()
    wait_until(lambda: server.request(CHAT, {**heavy, **HELLO}).status == 200)
    server.wait_idle()


def test_requests_may_be_pipelined_or_arrive_byte_by_byte(server):
    body = json.dumps(HELLO).encode()
    request = b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s\r\n" % (CHAT.encode(), len(body), body)
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request:
            connection.sendall(bytes([byte]))
        connection.sendall(request * 2 + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 4
    with begin_upload(server, f"Content-Length: {len(body)}\r\nExpect: 100-continue") as upload:
        assert upload.recv(100).startswith(b"HTTP/1.1 100")
        upload.sendall(body)
        assert read_response(upload).status == 200


@pytest.mark.parametrize("stray", [b"\r\n", b"x" * 1_000_000], ids=["a newline", "a flood"])
def test_work_ends_when_a_client_sends_more_and_leaves(server, stray):
    connection = server.send(CHAT, ENDLESS)
    wait_until(lambda: metric(server, "requests_running"))
    cancelled = metric(server, "requests_cancelled_total")
    connection.sock.sendall(stray)
    connection.close()
    wait_until(lambda: metric(server, "requests_cancelled_total") > cancelled)
    server.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reset", [False, True])
def test_work_ends_when_its_client_leaves(server, stream, reset):
    cancelled = metric(server, "requests_cancelled_total")
    running, queued = (server.send(CHAT, {**ENDLESS, "stream": stream}) for _ in range(2))
    wait_until(lambda: metric(server, "requests_running") == metric(server, "requests_waiting") == 1)
    for connection in queued, running:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        connection.close()
    server.wait_idle()
    assert metric(server, "requests_cancelled_total") == cancelled + 2


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(server):
    count = 3500  # with their alternatives, more bytes than the sockets hold
    body = {**ENDLESS, "max_tokens": count, "stream": True, "top_logprobs": 20, "n": 2}
    start = metric(server, "generated_tokens_total")
    connection = server.send(CHAT, body)
    wait_until(lambda: metric(server, "generated_tokens_total") > start)
    assert server.post(CHAT, HELLO)["usage"]["completion_tokens"] == 2  # although it has the only place
    assert metric(server, "generated_tokens_total") < start + 2 * count
    chunks = Response(200, None, connection.getresponse().read().decode()).events()
    assert sum(len(c["choices"][0]["logprobs"]["content"]) for c in chunks if c["choices"][0]["logprobs"]) == 2 * count


def test_a_waiting_stream_gets_headers_and_empty_events(scripted_command, tmp_path):
    """The first reply must outlast the 5 s between empty events, and an idle machine fills the usual context sooner."""
    model = scripted.write_model(tmp_path / "scripted", context=1 << 18)
    with Server(scripted_command[0], model, "--parallel", 1, "--context", 1 << 18) as server:
        blocker = server.send(CHAT, ENDLESS)
        wait_until(lambda: metric(server, "requests_running"))
        question = [user("Say «Hi»")]
        streams = [server.send(api, request_body(api, question, think=True, stream=True)).getresponse() for api in APIS]
        heads = []
        for stream, mark, times in zip(
            streams, ['"delta":{}', "thinking_delta", "event: response.in_", "done"], [1, 1, 2, 1], strict=True
        ):
            heads.append("")
            while heads[-1].count(mark) < times:
                line = stream.readline().decode()
                assert line, f"the stream ended without {mark}"
                heads[-1] += line
        assert metric(server, "requests_waiting") == 4
        blocker.close()
        for api, head, stream in zip(APIS, heads, streams, strict=True):
            reply, direct = (
                read_reply(api, Response(200, None, head + stream.read().decode())),
                ask(server, api, question, think=True),
            )
            assert (reply.reasoning, reply.content) == (direct.reasoning, "Hi")


def test_a_full_queue_says_to_retry(server):
    waiting = [server.send(CHAT, {**ENDLESS, "n": 16, "stream": True}).getresponse()]
    while waiting[-1].status == 200:
        waiting.append(server.send(CHAT, {**ENDLESS, "n": 16, "stream": True}).getresponse())
    assert (waiting[-1].status, waiting[-1].headers["Retry-After"]) == (503, "1")
    for response in waiting:
        response.close()
    server.wait_idle()
    assert server.request(CHAT, HELLO).status == 200


def test_each_request_is_logged_without_its_text(server):
    refusal = "refused with 400 for tool_choice"
    earlier = server.log().count(refusal)
    server.chat("The code word is heron.", max_tokens=7, ignore_eos=True)
    server.request(
        CHAT, {**HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "heron"}}}
    )
    wait_until(lambda: "7 generated at" in server.log() and server.log().count(refusal) > earlier)
    assert "heron" not in server.log()


def test_each_refusal_is_one_line_with_its_cause(server):
    start = len(server.log())
    server.request("/v1/absent?key=heron")
    server.request(CHAT, HELLO, {"Origin": "https://page.example"})
    server.request(RESPONSES + "/a%0Aforged%1B")
    wait_until(lambda: "forged" in server.log())
    lines = server.log()[start:].splitlines()
    first, second, third = (line for line in lines if any(word in line for word in ("absent", "Origin", "forged")))
    assert first == "/v1/absent: refused with 404: nothing is served at /v1/absent"
    assert "403: the Origin 'https://page.example' is not allowed" in second
    assert r"404: no response 'a\nforged\x1b' is stored" in third


def test_a_failed_device_gives_503_and_then_exit_code_1(scripted_command):
    with Server(*scripted_command) as server:
        assert server.request(CHAT, {"messages": [user("FAIL_DEVICE")]}).status == 503
        health = server.request("/health")
        assert (health.status, health.json()) == (503, {"status": "failed"})
        assert server.request(MESSAGES, HELLO).status == 503
        assert server.process.wait(60) == 1 and "the device has failed: a scripted fault" in server.log()


def test_sigterm_lets_running_replies_finish(roton, tiny_model):
    with Server(roton, tiny_model) as server, ThreadPoolExecutor() as pool:
        holder = server.send(CHAT, ENDLESS)
        reply = pool.submit(server.post, CHAT, {**ENDLESS, "max_tokens": 500})
        wait_until(lambda: metric(server, "requests_running") == 2)
        server.process.terminate()
        wait_until(lambda: server.request("/health").status == 503)
        assert server.request(CHAT, HELLO).status == 503
        assert reply.result()["usage"]["completion_tokens"] == 500
        holder.close()
        assert server.process.wait(60) == 0


def test_sigint_cuts_them_off(roton, tiny_model):
    with Server(roton, tiny_model) as server:
        connection = server.send(CHAT, ENDLESS)
        wait_until(lambda: metric(server, "requests_running"))
        assert server.stop(signal.SIGINT) == 130
        with pytest.raises(ConnectionError):
            connection.getresponse()
