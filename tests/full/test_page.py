"""The chat page, in Chromium."""

import json
import shutil

import pytest
from helpers.server import Server, wait_until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        # No name resolves, so the browser can reach only the test's own server.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture(scope="module")
def server(roton, parrot):
    with Server(roton, parrot / "parrot-Q4_K_M.gguf", "--context", 8192, "--api-key", "secret") as server:
        yield server


@pytest.fixture
def page(browser, server):
    """With the key entered and greedy sampling. No script may fail, and nothing may load from elsewhere."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("API key")
    change_settings(page, key="secret", temperature="0")
    expect(page.locator("#model")).to_have_text("parrot-Q4_K_M")
    yield page
    context.close()
    assert faults == []


def change_settings(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        field = page.locator(f"dialog [name={name}]")
        (field.select_option if name in ("theme", "thinking") else field.fill)(value)
    page.keyboard.press("Escape")


def say(page, text):
    count = page.locator("article.assistant").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    reply = page.locator("article.assistant").nth(count)
    expect(reply.locator("footer")).to_be_visible()
    return reply


def scripted(page, text):
    """The reply that the page shows when the model writes `text`."""
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
    return say(page, "Hi").locator(".text")


def test_a_conversation_is_shown_edited_saved_and_deleted(page):
    reply = say(page, "Think «Hmm.»\nSay «Hello there»")
    expect(reply.locator(".text")).to_have_text("Hello there")
    expect(reply.get_by_text("Hmm.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Hmm.")).to_be_visible()
    assert "tokens/s" in say(page, "Say «Two»").locator("footer").inner_text()

    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edit the message").fill("Say «Three»")
    page.keyboard.press("Enter")
    texts = page.locator("article.assistant .text")
    expect(texts).to_have_text(["Hello there", "Three"])
    expect(page.locator("#send")).to_be_visible()
    with page.expect_request("**/v1/chat/completions") as request:
        page.get_by_role("button", name="Regenerate").last.click()
    assert len(request.value.post_data_json["messages"]) == 3
    expect(page.locator("article.assistant footer")).to_have_count(2)

    page.reload()
    expect(texts).to_have_text(["Hello there", "Three"])
    page.keyboard.press("Alt+n")
    expect(texts).to_have_count(0)
    page.locator("nav .title").click()
    expect(texts).to_have_count(2)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete").click()
    expect(page.locator("nav .title, article")).to_have_count(0)


def test_escape_stops_a_reply_on_the_server_too(page, server):
    def endless(route):
        route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})

    page.route("**/v1/chat/completions", endless)
    page.get_by_label("Message", exact=True).fill("Hello")
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant .text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator("article.assistant footer")).to_contain_text("stopped")
    wait_until(lambda: "cancelled" in server.log())


def test_typing_gives_the_prompt_a_head_start(page):
    with page.expect_response("**/v1/draft") as response:
        page.get_by_label("Message", exact=True).fill("Some typed words. " * 10 + "Say «Hi»")
    tokens = response.value.json()["tokens"]
    page.wait_for_timeout(2000)
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant footer")).to_contain_text(f"{tokens} of")


def test_a_refusal_is_shown(page):
    expect(say(page, "7" * 9000)).to_contain_text("prompt is too long")


def test_markdown_is_rendered_and_code_is_copied(page):
    code = "if (a < b && *p)\n    return;"
    prose = "# Title\n**bold** *it* `x` a_b_c\n\n1. one\n   - inner\n2. two\n\n> said\n\n|a|b|\n|-|-|\n|1|2|"
    text = scripted(page, f"{prose}\n\n```c\n{code}\n```")
    wanted = {
        "h2": "Title",
        "strong": "bold",
        "em": "it",
        "p code": "x",
        "ol ul": "inner",
        "blockquote": "said",
        "td + td": "2",
    }
    assert {selector: text.locator(selector).inner_text() for selector in wanted} == wanted
    text.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_html_and_script_links_stay_text(page):
    plain = '<img src=x onerror="alert(1)"> <script>alert(1)</script> [click](javascript:alert(1))'
    text = scripted(page, plain + " ![picture](https://page.example/a.png)")
    assert text.inner_text() == plain + " picture"
    assert text.locator("*").evaluate_all("nodes => nodes.map(n => n.tagName)") == ["P", "A"]


def test_themes_and_phone_widths(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    change_settings(page, theme="light")
    assert background() == light

    page.set_viewport_size({"width": 340, "height": 640})
    scripted(page, f"{'word' * 50}\n```\n{'code ' * 50}\n```")
    assert page.evaluate("[document.body, scroller].every(node => node.scrollWidth <= 340)")
    expect(page.locator("aside")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("aside")).to_be_visible()


def test_the_status_view_plots_the_server(page):
    say(page, "Say «Hi»")
    page.get_by_role("button", name="Status").click()
    expect(page.locator("figure", has_text="Requests running").locator("output")).to_have_text("0")
    expect(page.locator("figure", has_text="Cache in memory")).to_contain_text("MiB")
    assert "NaN" not in page.locator("#status").inner_html()
