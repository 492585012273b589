"""The model that `roton_scripted` steers (tests/scripted/): random weights, and a template with thinking and tools."""

import json
from dataclasses import replace

from helpers import checkpoints

# It behaves as Qwen3.5's does: reasoning before the user's last message is dropped, and calls take that form.
TEMPLATE = r"""
{%- set head = messages[0].content if messages[0].role == 'system' else '' %}
{%- if tools or head %}
    {{- '<|im_start|>system\n' }}
    {%- for tool in tools or [] %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- head + '<|im_end|>\n' }}
{%- endif %}
{%- set last = namespace(user=-1) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if last.user < 0 %}{{ raise_exception('The user has not spoken.') }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {%- if not loop.first %}{{ raise_exception('Only the first message may be a system message.') }}{% endif %}
    {%- elif message.role == 'user' %}
        {{- '<|im_start|>user\n' + message.content + '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response><|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > last.user %}
            {{- '<think>\n' + (message.reasoning_content or '') + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n' if not loop.first else '\n\n' if message.content else '' }}
            {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# Each is one token, so that a turn's header is about as short as in a real vocabulary.
WORDS = ["ĊĊ", "user", "assistant", "system", "Say", "Â«", "Â»", "function", "parameter"]
WORDS += ["ĠRule", "Ġkeep", "Ġfile", "Ġshort", "Ġand", "Ġtest", "Ġit", "type", "object", "string", "properties"]


def write_model(folder, context=16384):
    shape = replace(checkpoints.QWEN35, blocks=2, vocabulary=368, context=context, template=TEMPLATE)
    checkpoints.write_folder(folder, shape)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocabulary |= checkpoints.TOKEN_IDS
    for word in WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocabulary:
                vocabulary[word[:end]] = len(vocabulary)
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    assert len(vocabulary) <= shape.vocabulary
    path.write_text(json.dumps(tokenizer))
    return folder
