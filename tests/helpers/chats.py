"""Conversations to render, and jinja2 set up as transformers sets it up."""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Json = dict[str, Any]


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    return environment.from_string(source)


def say(role: str, content: str | None, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(name: str, arguments: Any, call_id: str = "call00001") -> Json:
    return {"type": "function", "function": {"name": name, "arguments": arguments}, "id": call_id}


def result(name: str, content: str, call_id: str = "call00001") -> Json:
    return say("tool", content, tool_call_id=call_id, name=name)


def tool(name: str, parameters: Json | None, **more: Any) -> Json:
    function = {"name": name, "description": f" Does «{name}» <now>.\n", "parameters": parameters, **more}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def record(required: list[str], **properties: Any) -> Json:
    return {"type": "object", "properties": properties, "required": required}


TEXT = {"type": "string"}
READ = tool("read", record(["path"], path={"type": "string", "description": 'A "path"'}))
WRITE = tool("write", record(["path", "text"], path=TEXT, text=TEXT))
TUNE = tool(
    "tune",
    record(
        ["id"],
        id=TEXT,
        n={"type": ["integer", "null"], "minimum": -1, "default": None},
        on={"type": "boolean", "default": True},
        rate={"type": "number", "maximum": 1e21, "default": 0.10, "enum": [1.0, 2.5e-7, 0.1]},
        note=TEXT,
        span={"anyOf": [{"type": "object"}, {"type": "null"}]},
    ),
)
TOOLS = [READ, WRITE, TUNE]
TUNING = {"span": {"to": [9, None, "é\n"]}, "n": None, "on": True, "rate": 2.5e-7, "id": " 42\n"}
SYSTEM, QUESTION = say("system", "Be brief. "), say("user", "\nOpen a.c, 请 🦀\u3000")
TOOL_LOOP = [
    QUESTION,
    say("assistant", "", reasoning_content="I need it.\n", tool_calls=[call("read", {"path": "a.c"})]),
    result("read", "int x;\r\n"),
    say("assistant", "Next.", tool_calls=[call("tune", TUNING, "call00002")]),
    result("tune", '{"ok": true}', "call00002"),
]
PARALLEL = [
    QUESTION,
    say("assistant", "", tool_calls=[call("read", {}), call("write", {"text": "\tcc \n"}, "call00002")]),
    result("read", ""),
    result("write", "done", "call00002"),
]
ANSWERED = [say("assistant", " It is short.\n", reasoning_content="Done now."), say("user", "Go on.")]

CHATS = {
    "question": {"messages": [QUESTION]},
    "history": {"messages": [SYSTEM, QUESTION, *ANSWERED]},
    "no thinking": {"messages": [SYSTEM, QUESTION, *ANSWERED], "variables": {"enable_thinking": False}},
    "tools": {"messages": [QUESTION], "tools": TOOLS, "variables": {"enable_thinking": True}},
    "tool loop": {"messages": [SYSTEM, *TOOL_LOOP], "tools": TOOLS},
    "parallel calls": {"messages": PARALLEL, "tools": TOOLS},
    "after a tool loop": {"messages": [SYSTEM, *TOOL_LOOP, *ANSWERED], "tools": TOOLS},
    "kept reasoning": {
        "messages": [*TOOL_LOOP, *ANSWERED],
        "tools": TOOLS,
        "variables": {"preserve_thinking": True, "truncate_history_thinking": False},
    },
}


def variables_of(chat: Json, **more: Any) -> Json:
    given = {"messages": chat["messages"], "tools": chat.get("tools"), "add_generation_prompt": True}
    return {**given, **chat.get("variables", {}), **more}
