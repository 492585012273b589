"""Published chat templates against transformers."""

import pytest
from helpers.chats import CHATS, variables_of
from helpers.driver import Driver
from transformers import PreTrainedTokenizerFast

CALL_FORMS = {
    "Qwen3.5-4B": "qwen35",
    "Qwen3-Coder": "qwen35",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen35",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "meta-llama-Llama-3.1-8B-Instruct": None,
    "meta-llama-Llama-3.2-3B-Instruct": None,
    "meta-llama-Llama-3.3-70B-Instruct": None,
}
# In jinja2, text that is added to a `safe` string gets escaped for HTML. Roton never escapes.
ESCAPES_HTML = {"meetkai-functionary-medium-v3.1.jinja"}
TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


@pytest.fixture(scope="module")
def reference(smollm):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(smollm / "tokenizer.json"), **TOKENS)

    def render(source, chat):
        options = {"tools": chat.get("tools"), "add_generation_prompt": True, **chat.get("variables", {})}
        try:
            return tokenizer.apply_chat_template(chat["messages"], chat_template=source, tokenize=False, **options)
        except Exception:
            return None

    return render


@pytest.mark.parametrize("name", CALL_FORMS)
def test_prompts_equal_transformers(build, smollm, llama_cpp, reference, name):
    source = (llama_cpp / "models/templates" / f"{name}.jinja").read_text()
    with Driver(build / "tests/render_prompt", smollm) as render:
        for chat in CHATS.values():
            prompt = render(template=source, **chat)
            assert prompt["call_form"] == (CALL_FORMS[name] or "hermes")
            if CALL_FORMS[name] or "tools" not in chat:
                assert prompt["text"] == reference(source, chat)


def with_thinking(message):
    """transformers copies the reasoning to this name for the templates that read it there."""
    return {**message, "thinking": message["reasoning_content"]} if "reasoning_content" in message else message


def test_the_engine_runs_every_published_template_as_transformers_does(build, llama_cpp, reference):
    compared, different = 0, {}
    with Driver(build / "tests/render_jinja") as render:
        for path in sorted((llama_cpp / "models/templates").glob("*.jinja")):
            source = path.read_text()
            for name, chat in CHATS.items():
                chat = {**chat, "messages": [with_thinking(message) for message in chat["messages"]]}
                want = reference(source, chat)
                if want is None:
                    continue
                reply = render(template=source, variables=variables_of(chat, documents=None, **TOKENS))
                compared += 1
                if reply.get("text") != want:
                    different[path.name] = reply.get("error", name)
    print(f"{compared} renderings compared")
    assert compared > 300 and different.keys() <= ESCAPES_HTML
