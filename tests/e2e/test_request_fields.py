"""Fields as llama.cpp, vLLM, Ollama and LM Studio take them. Each is honoured or refused, and never dropped."""

import json

import jsonschema
import openai
import pytest
from helpers.apis import APIS, MESSAGES, OLLAMA, RESPONSES, TOOLS, read_reply, request_body, user
from helpers.server import CHAT, Server

COMPLETIONS = "/v1/completions"
THOUGHT = "I will follow the orders."
ORDER = "Say «Hi»\nCall «read_file» with «path»=«a.c»"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [7]}},
    "required": ["n"],
    "additionalProperties": False,
}

every_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def server(scripted_server):
    return scripted_server


def send(server, api, prompt="Say «Hi»", /, **fields):
    """A request with nothing in it but one message and the fields."""
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    return server.request(api, {"input" if api == RESPONSES else "messages": messages, **fields})


def reply(server, api, prompt="Say «Hi»", /, **fields):
    return read_reply(api, send(server, api, prompt, **fields))


def assert_refused(response, cause):
    assert response.status == 400 and cause in response.text, response.text


@every_api
def test_values_that_ask_for_nothing_change_nothing(server, api):
    limits = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "thinking_budget", "top_k"]
    off = ["dry_multiplier", "mirostat", "xtc_probability", "dynatemp_range", "min_tokens", "repeat_penalty"]
    empty = ["functions", "tools", "logit_bias", "stop", "bad_words", "stop_token_ids", "chat_template_kwargs", "lora"]
    fields = dict.fromkeys([*limits, "seed", "top_n_sigma", "reasoning_budget_tokens", "repeat_last_n"], -1)
    fields |= dict.fromkeys(off, 0) | {"typical_p": 1, "reasoning_effort": "auto", "grammar": "", "tool_choice": ""}
    plain = reply(server, api)
    assert plain.content == "Hi"
    for nothing in [], {}, None:
        assert reply(server, api, **fields, **dict.fromkeys([*empty, "response_format"], nothing)) == plain


@every_api
def test_every_name_for_the_token_limit_counts(server, api):
    for name in "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict":
        cut = reply(server, api, "Say «12345»", think=False, **{name: "3"})
        assert (cut.content, cut.cut) == ("123", True), name


def test_a_limit_of_zero_only_prefills(server):
    first = server.chat("Zero " * 30, max_tokens=0)
    server.wait_idle()
    second = server.chat("Zero " * 30, max_tokens=1)
    assert (first["usage"]["completion_tokens"], first["choices"][0]["finish_reason"]) == (0, "length")
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 100


def test_a_seed_of_minus_one_is_random(server):
    def sample(seed):
        return server.chat("Hello", temperature=5, max_tokens=16, seed=seed)["choices"]

    assert sample(5) == sample(5.0) == sample("5") and sample(-1) != sample(-1)


@every_api
def test_every_switch_for_thinking_counts(server, api):
    def switches(on):
        effort = "low" if on else "none"
        yield from ({name: on} for name in ("think", "thinking", "enable_thinking", "reasoning"))
        yield from ({"reasoning_effort": effort}, {"reasoning": {"effort": effort}}, {"reasoning": {"enabled": on}})
        yield {"thinking": {"type": "enabled" if on else "disabled"}, "reasoning_effort": "high"}
        yield {"chat_template_kwargs": {"enable_thinking": on}, "think": True}

    for on in False, True:
        for fields in switches(on):
            assert reply(server, api, **fields).reasoning == (THOUGHT if on else ""), fields
    budgets = [{name: 3} for name in ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")]
    for fields in [*budgets, {"reasoning": {"max_tokens": 3}}, {"thinking": {"budget_tokens": 3}}]:
        assert reply(server, api, "Think «12345»\nSay «Hi»", think=True, **fields).reasoning == "123", fields


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_can_be_hidden(server, stream):
    for fields in {"include_reasoning": False}, {"reasoning": {"exclude": True}}, {"reasoning_format": "hidden"}:
        hidden = reply(server, CHAT, stream=stream, **fields)
        assert (hidden.reasoning, hidden.content) == ("", "Hi")


@every_api
def test_every_spelling_of_a_schema_is_enforced(server, api):
    for fields in [
        {"json_schema": SCHEMA},
        {"json_schema": {"name": "r", "schema": SCHEMA}},
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"format": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": "true"}}},
        {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
        {"text": {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}}},
    ]:
        assert json.loads(reply(server, api, **fields).content) == {"n": 7}, fields


def test_a_schema_binds_a_raw_completion(server):
    [choice] = server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 200, "guided_json": SCHEMA})["choices"]
    jsonschema.validate(json.loads(choice["text"]), SCHEMA)


@pytest.mark.parametrize("api", [*APIS, COMPLETIONS])
def test_what_cannot_be_honoured_is_refused_by_name(server, api):
    prompt = {"prompt": "a"} if api == COMPLETIONS else {}
    for name, value in {
        "grammar": 'root ::= "a"',
        "guided_grammar": 'root ::= "a"',
        "guided_regex": "a+",
        "guided_choice": ["a"],
        "structured_outputs": {"regex": "a+"},
        "response_format": {"type": "structural_tag"},
        "json_schema": "not JSON",
        "allowed_token_ids": [1],
        "stop_token_ids": [1],
        "bad_words": ["a"],
        "min_tokens": 5,
        "typical_p": 0.9,
        "mirostat": 2,
        "dry_multiplier": 0.8,
        "chat_template": "{{ 1 }}",
    }.items():
        assert_refused(send(server, api, **prompt, **{name: value}), name)
    assert_refused(send(server, api, **prompt, guided_json=SCHEMA, json_schema={"type": "null"}), "differs")
    assert_refused(send(server, api, **prompt, guided_json={"type": "string", "pattern": r"(a)\1"}), "pattern")
    if api not in (CHAT, COMPLETIONS):
        assert_refused(send(server, api, n=2), "n must be 1")


def test_ollamas_options_are_checked_too(server):
    assert_refused(send(server, OLLAMA, options={"mirostat": 1}), "options.mirostat")
    assert_refused(server.request("/api/generate", {"prompt": "a", "context": [1, 2]}), "context")


def test_every_spelling_of_a_bias_counts(server):
    def text(bias):
        body = {"prompt": "a", "max_tokens": 3, "temperature": 0, "logit_bias": bias}
        return server.post(COMPLETIONS, body)["choices"][0]["text"]

    assert text({"65": 100}) == text([[65, 100]]) == text([["A", 1000]]) == text({"A": 100}) == "AAA"
    assert text([[65, 100], [65, False], [66, 50]]) == "BBB"


def test_a_repetition_penalty_keeps_to_its_window(server):
    def tokens(prompt, count, **fields):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 20, "ignore_eos": True, **fields}
        return server.post(COMPLETIONS, body)["choices"][0]["logprobs"]["tokens"]

    prompt = "The same words, the same words, the same"
    plain, whole = tokens(prompt, 60), tokens(prompt, 60, repeat_penalty=100)
    assert plain == tokens(prompt, 60, repeat_penalty=100, repeat_last_n=0) != whole
    assert whole == tokens(prompt, 60, repeat_penalty=100, repeat_last_n=1000)
    windowed = tokens(prompt, 60, repeat_penalty=100, repeat_last_n=2)
    assert len(set(windowed)) < len(set(whole))
    assert not any(token and token in windowed[i + 1 : i + 3] for i, token in enumerate(windowed))  # padding is ""


@every_api
def test_every_spelling_of_a_tool_and_of_a_choice_counts(server, api):
    tool = TOOLS[0]
    flat = {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    shapes = [{"type": "function", "function": tool}, {"type": "function", **tool}, flat]
    replies = [reply(server, api, ORDER, tools=[shape]) for shape in shapes]
    assert replies == [replies[0]] * 3 and replies[0].parsed_calls() == [("read_file", {"path": "a.c"})]

    order, named = ORDER.split("\n")[1], {"name": "write_file"}
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    for choice in "any", "required", {"type": "any"}:
        forced = reply(server, api, ORDER, tools=tools, tool_choice=choice, think=False, max_tokens=60)
        assert forced.content == "" and (forced.calls or api == OLLAMA), choice
    for choice in "none", {"type": "none"}:
        assert reply(server, api, order, tools=tools, tool_choice=choice).calls == []
    for choice in "write_file", {"type": "tool", **named}, {"type": "function", "function": named}:
        forced = reply(server, api, order, tools=tools, tool_choice=choice, think=False, max_tokens=60)
        assert {name for name, _ in forced.calls} <= {"write_file"} and (forced.calls or api == OLLAMA), choice


@pytest.mark.parametrize("stream", [False, True])
def test_the_old_functions_field_gets_the_old_reply(server, stream):
    chat = openai.OpenAI(base_url=server.url, api_key="x", _strict_response_validation=True).chat.completions
    request = {"model": "any", "messages": [user(ORDER)], "functions": TOOLS}
    if stream:
        with chat.stream(**request) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = chat.create(**request).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, call.arguments) == ("function_call", "read_file", '{"path":"a.c"}')


def test_every_spelling_of_a_history_gives_one_prompt(server):
    def logprobs(turn, answer):
        messages = [user("Open a.c"), {"role": "assistant", **turn}, answer]
        return server.chat(messages, max_tokens=1, top_logprobs=5)["choices"][0]["logprobs"]

    call = {"name": "read_file", "arguments": '{"path": "a.c"}'}
    turn = {"reasoning_content": "Hmm.", "tool_calls": [{"id": "c", "function": call}]}
    plain = logprobs(turn, {"role": "tool", "content": '{"size":3}'})
    blocks = [
        {"type": "thinking", "thinking": "Hmm."},
        {"type": "tool_use", "name": "read_file", "input": {"path": "a.c"}},
    ]
    assert plain == logprobs({"content": blocks}, user([{"type": "tool_result", "content": '{"size":3}'}]))
    assert plain == logprobs({"reasoning": "Hmm.", "function_call": call}, {"role": "function", "content": {"size": 3}})
    assert plain != logprobs(turn, {"role": "tool", "content": {"size": 4}})


def test_a_messages_reply_tells_a_full_context_from_its_own_limit(scripted_command):
    with Server(*scripted_command, "--context", 128) as server:
        request = request_body(MESSAGES, [user(f"Say «{'x' * 80}»")])
        assert server.post(MESSAGES, request)["stop_reason"] == "model_context_window_exceeded"
        events = server.request(MESSAGES, {**request, "stream": True}).events()
        assert events[-2]["delta"]["stop_reason"] == "model_context_window_exceeded"
        assert server.post(MESSAGES, {**request, "max_tokens": 5})["stop_reason"] == "max_tokens"


def test_apps_find_what_they_probe_for(server):
    assert "num_ctx 16384" in server.post("/api/show", {})["parameters"].split("\n")
    assert [int(part) for part in server.request("/api/version").json()["version"].split(".")] >= [0, 13, 4]
    assert server.request("/api/pull", {"model": "any"}).events()[-1] == {"status": "success"}
    assert server.request("/api/v0/models").json()["data"][0]["loaded_context_length"] == 16384


def test_input_that_expands_is_refused_early(server):
    tool = {"name": "t", "description": "word " * 80_000, "input_schema": {}, "defer_loading": True}
    references = user([{"type": "tool_reference", "tool_name": "t"}] * 10_000)
    assert_refused(send(server, MESSAGES, [references], tools=[tool]), "tools that its messages load exceed 4 MiB")

    call = {"function": {"name": "f", "arguments": '{"a": [' + "{}," * 60_000 + "{}]}"}}
    assert_refused(send(server, CHAT, [{"role": "assistant", "tool_calls": [call] * 4}]), "tool_calls[3]")

    first = server.post(RESPONSES, {"input": [user("Say «Hi»"), {"type": "web_search_call", "action": "x" * 2**20}]})
    newest = server.request(f"{RESPONSES}/{first['id']}/input_items").json()["first_id"]
    assert_refused(send(server, RESPONSES, [{"id": newest}] * 10_000), "exceed 32 MiB")


@pytest.mark.timeout(30)  # a search of the list for each tool would take minutes
@pytest.mark.parametrize("api", [CHAT, RESPONSES])
def test_a_long_list_of_allowed_tools_is_read_once(server, api):
    tools = [{"type": "function", "name": f"tool{i}"} for i in range(50_000)] + [{"type": "function", **TOOLS[0]}]
    allowed = [{"type": "function", "name": f"other{i}"} for i in range(50_000)] + [{"name": "read_file"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    body = {"input" if api == RESPONSES else "messages": [user("Hi")]}
    count = server.post(f"{api}/input_tokens", {**body, "tools": tools, "tool_choice": choice})
    assert count == server.post(f"{api}/input_tokens", {**body, "tools": tools[-1:]})
    assert count != server.post(f"{api}/input_tokens", body)


@pytest.mark.parametrize("backslashes", range(5))
def test_a_string_ends_at_its_first_quote_that_is_not_escaped(server, backslashes):
    """Otherwise a comment could hide values from the count that bounds a request's memory."""
    text = "\\" * backslashes + '" /* " */ "'
    body = f'{{"max_tokens": 0, "messages": [{{"role": "user", "content": "{text}}}]}}'
    assert (
        "comments are not allowed" not in server.request(CHAT, body.replace(text, json.dumps(text)[1:]).encode()).text
    )
    first_slash = body.index("*/") + 1 if backslashes % 2 else body.index("/*")
    assert_refused(server.request(CHAT, body.encode()), f"byte {first_slash}: comments are not allowed")
