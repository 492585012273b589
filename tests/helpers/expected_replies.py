"""Serves a model, and checks its replies against transformers' in parrot's expected.json.

Needs only the standard library:

    PYTHONPATH=tests python3 -m helpers.expected_replies ROTON MODEL EXPECTED_JSON [OPTIONS OF roton serve]
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers.server import Server


def expected_message(case):
    """Splits the raw reply into reasoning, content and calls."""
    reasoning, _, rest = case["reply"].rpartition("\n</think>\n\n")
    schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in case["tools"]}
    calls = []
    for name, body in re.findall(r"<function=(\w+)>\n(.*?)</function>", rest, re.S):
        values = re.findall(r"<parameter=(\w+)>\n(.*?)\n</parameter>", body, re.S)
        calls.append((name, {k: v if schemas[name][k]["type"] == "string" else json.loads(v) for k, v in values}))
    return reasoning, rest.split("<tool_call>")[0].strip(), calls


def ask(server, case):
    variables = {"enable_thinking": case["enable_thinking"]}
    return server.chat(
        case["messages"], tools=case["tools"], chat_template_kwargs=variables, logprobs=True, max_tokens=400
    )


def check(case, completion):
    choice, usage = completion["choices"][0], completion["usage"]
    raw = b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"]).decode(errors="replace")
    assert raw == case["reply"], f"the reply is {raw!r}"
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (case["prompt_tokens"], len(case["reply_ids"])), (
        usage
    )
    message = choice["message"]
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", [])]
    assert (message.get("reasoning_content", ""), message["content"] or "", calls) == expected_message(case), message
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop"), choice["finish_reason"]


def find_faults(server, cases):
    """Asks one at a time, then all at once from the cache. The two must agree to the last digit."""
    alone = [ask(server, case) for case in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(lambda case: ask(server, case), cases))
    faults = {}
    for case, first, second in zip(cases, alone, together, strict=True):
        try:
            check(case, first)
            assert first["choices"][0]["logprobs"] == second["choices"][0]["logprobs"], "differs in a batch"
        except AssertionError as fault:
            faults[case["name"]] = str(fault)
    return faults


def main(roton, model, expected, *options):
    cases = json.loads(Path(expected).read_text(encoding="utf-8"))
    with Server(roton, model, *options) as server:
        print(server.log(), end="")
        faults = find_faults(server, cases)
    for name, fault in faults.items():
        print(f"FAILED {name}: {fault}")
    print(f"{len(cases) - len(faults)} of {len(cases)} replies are right")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 else __doc__)
