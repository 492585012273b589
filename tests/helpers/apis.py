"""One conversation in the words of each API, and each API's reply checked against its maker's types."""

import json
from dataclasses import dataclass, field

import anthropic.types
import ollama
import openai.types.chat
import openai.types.responses
from helpers.server import CHAT
from pydantic import TypeAdapter

MESSAGES, RESPONSES, OLLAMA = "/v1/messages", "/v1/responses", "/api/chat"
APIS = [CHAT, MESSAGES, RESPONSES, OLLAMA]

LONG = " ".join(f"Rule {i}: keep file {i * 37 % 101} short, and test it." for i in range(40))


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"name": name, "description": f"The {name} tool.", "parameters": schema}


TOOLS = [tool("read_file", path="string", limit="integer"), tool("write_file", path="string", content="string")]


def user(text):
    return {"role": "user", "content": text}


def system(text, role="system"):
    return {"role": role, "content": text}


def assistant(text="", reasoning="", calls=()):
    """Each call is (id, name, arguments)."""
    return {"role": "assistant", "content": text, "reasoning": reasoning, "calls": calls}


def result(call_id, text):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def _chat_message(message, spell_arguments, reasoning_key):
    if message["role"] != "assistant":
        return message
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": spell_arguments(arguments)}}
        for call_id, name, arguments in message["calls"]
    ]
    return {
        "role": "assistant",
        "content": message["content"],
        reasoning_key: message["reasoning"],
        "tool_calls": calls,
    }


def _anthropic_message(message):
    if message["role"] == "tool":
        return user([{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}])
    if message["role"] != "assistant":
        return message
    blocks = [{"type": "thinking", "thinking": message["reasoning"], "signature": ""}]
    blocks += [{"type": "text", "text": message["content"]}]
    blocks += [{"type": "tool_use", "id": i, "name": name, "input": given} for i, name, given in message["calls"]]
    return {"role": "assistant", "content": blocks}


def _response_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    if message["role"] != "assistant":
        return [message]
    thought = {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": message["reasoning"]}],
    }
    calls = [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        for call_id, name, arguments in message["calls"]
    ]
    return [thought, {"role": "assistant", "content": [{"type": "output_text", "text": message["content"]}]}, *calls]


def request_body(api, messages, tools=(), think=False, limit=200, **extra):
    """A greedy request."""
    functions = [{"type": "function", "function": tool} for tool in tools]
    effort = "medium" if think else "none"
    if api == CHAT:
        messages = [_chat_message(message, json.dumps, "reasoning_content") for message in messages]
        body = {"messages": messages, "tools": functions, "reasoning_effort": effort, "max_tokens": limit}
    elif api == MESSAGES:
        tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools]
        body = {"messages": [_anthropic_message(message) for message in messages], "tools": tools, "max_tokens": limit}
        body["thinking"] = {"type": "adaptive" if think else "disabled"}
    elif api == RESPONSES:
        items = [item for message in messages for item in _response_items(message)]
        tools = [{"type": "function", **tool} for tool in tools]
        body = {"input": items, "tools": tools, "reasoning": {"effort": effort}, "max_output_tokens": limit}
    else:
        messages = [_chat_message(message, dict, "thinking") for message in messages]
        options = {"temperature": 0, "num_predict": limit}
        return {"model": "any", "messages": messages, "tools": functions, "think": think, "options": options, **extra}
    return {"model": "any", **body, "temperature": 0, **extra}


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as text)
    cut: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def add_arguments(self, index, text):
        name, arguments = self.calls[index]
        self.calls[index] = (name, arguments + text)


def _compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _read_chat(reply, data):
    streamed = data["object"] == "chat.completion.chunk"
    (openai.types.chat.ChatCompletionChunk if streamed else openai.types.chat.ChatCompletion).model_validate(data)
    for choice in data["choices"]:
        message = choice["delta" if streamed else "message"]
        reply.reasoning += message.get("reasoning_content", "")
        reply.content += message.get("content") or ""
        reply.cut |= choice["finish_reason"] == "length"
        for call in message.get("tool_calls", []):
            if "id" in call:
                reply.calls.append((call["function"]["name"], ""))
            reply.add_arguments(call.get("index", -1), call["function"]["arguments"])
    if "usage" in data:
        reply.prompt_tokens = data["usage"]["prompt_tokens"]
        reply.cached_tokens = data["usage"]["prompt_tokens_details"]["cached_tokens"]


MESSAGE_DATA = TypeAdapter(anthropic.types.Message | anthropic.types.RawMessageStreamEvent)


def _read_messages(reply, data):
    if data["type"] != "ping":
        MESSAGE_DATA.validate_python(data)
    for block in data.get("content") or [data.get("content_block") or data.get("delta") or {}]:
        reply.reasoning += block.get("thinking", "")
        reply.content += block.get("text", "")
        if "input" in block:
            reply.calls.append((block["name"], _compact(block["input"]) if data["type"] == "message" else ""))
        if "partial_json" in block:
            reply.add_arguments(-1, block["partial_json"])
    if "usage" in data:
        reply.cut = data.get("delta", data)["stop_reason"] == "max_tokens"
        reply.cached_tokens = data["usage"]["cache_read_input_tokens"]
        reply.prompt_tokens = data["usage"]["input_tokens"] + reply.cached_tokens


RESPONSE_DATA = TypeAdapter(openai.types.responses.Response | openai.types.responses.ResponseStreamEvent)


def _read_responses(reply, data):
    RESPONSE_DATA.validate_python(data)
    kind, response = data.get("type", ""), data.get("response", data)
    for item in data.get("output") or ([data["item"]] if kind == "response.output_item.added" else []):
        text = "".join(piece["text"] for piece in item.get("content", []))
        reply.reasoning += text if item["type"] == "reasoning" else ""
        reply.content += text if item["type"] == "message" else ""
        if "call_id" in item:
            reply.calls.append((item["name"], item.get("arguments", "")))
    if kind.endswith(".delta") and "reasoning" in kind:
        reply.reasoning += data["delta"]
    elif kind == "response.output_text.delta":
        reply.content += data["delta"]
    elif kind.endswith(".delta"):
        reply.add_arguments(-1, data["delta"])
    if response.get("usage"):
        reply.cut = response["status"] == "incomplete"
        reply.prompt_tokens = response["usage"]["input_tokens"]
        reply.cached_tokens = response["usage"]["input_tokens_details"]["cached_tokens"]


def _read_ollama(reply, data):
    message = ollama.ChatResponse.model_validate(data).message
    reply.reasoning += message.thinking or ""
    reply.content += message.content
    reply.calls += [(call.function.name, _compact(call.function.arguments)) for call in message.tool_calls or []]
    if data["done"]:
        reply.cut = data["done_reason"] == "length"
        reply.prompt_tokens, reply.cached_tokens = data["prompt_eval_count"], data["prompt_eval_cached_count"]


READERS = {CHAT: _read_chat, MESSAGES: _read_messages, RESPONSES: _read_responses, OLLAMA: _read_ollama}


def read_reply(api, response):
    """From a whole response or a stream."""
    assert response.status == 200, response.text
    reply = Reply()
    for data in response.events():
        READERS[api](reply, data)
    return reply


def ask(server, api, messages, stream=False, **options):
    body = request_body(api, messages, stream=stream, stream_options={"include_usage": True}, **options)
    return read_reply(api, server.request(api, body))
