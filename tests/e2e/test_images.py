"""Models that see: against transformers' results, through each API, and computed once."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
from helpers import apis, checkpoints, families, pictures, towers
from helpers.pictures import data_url, encoded, png
from helpers.published import download_smolvlm
from helpers.server import CHAT, Server, wait_until
from helpers.towers import CONVERSATIONS, MODELS, TOLERANCE, distance, observe
from PIL import Image

FILE = png(300, 200)
QUESTION = "What is this?"
NOTE = "[An image was attached here, but this model cannot see it.]"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("towers")
    return cache(lambda name: MODELS[name](parent / name))


@pytest.fixture(scope="module")
def serve(roton, folders):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(Server(roton, folders(name), "--backend", "cpu")))


@pytest.fixture(scope="module")
def server(serve):
    return serve("qwen3.5")


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("model", MODELS)
def test_log_probabilities_are_those_of_transformers(serve, model, name):
    assert distance(serve(model), model, name) < TOLERANCE


def flatten_sections(config, _):
    config["text_config"]["rope_parameters"]["mrope_section"] = [8, 0, 0]


def transpose_table(_, tensors):
    table = tensors["model.visual.pos_embed.weight"]
    table[:] = table.reshape(7, 7, -1).swapaxes(0, 1).reshape(49, -1)


def slow_the_tower(config, _):
    config["vision_config"]["rope_parameters"] = {"rope_theta": 300}


@pytest.mark.parametrize("mistake", [flatten_sections, transpose_table, slow_the_tower])
def test_a_planted_mistake_in_positions_shows(roton, tmp_path, mistake):
    with Server(roton, towers.write_qwen(tmp_path, edit=mistake)) as mistaken:
        assert distance(mistaken, "qwen3.5", "one") > 3 * TOLERANCE


def swap_axes(_, tensors):
    name = "model.vision_tower.patch_embedder.position_embedding_table"
    tensors[name] = tensors[name][::-1]


def attend_causally(config, _):
    config["text_config"]["use_bidirectional_attention"] = None


def drop_bounds(_, tensors):
    for name in [name for name in tensors if name.endswith(("_min", "_max"))]:
        del tensors[name]


@pytest.mark.parametrize(
    ("model", "mistake"),
    [("gemma4", swap_axes), ("gemma4", slow_the_tower), ("gemma4", attend_causally), ("gemma4-small", drop_bounds)],
)
def test_a_planted_mistake_in_gemma_shows(roton, tmp_path, model, mistake):
    with Server(roton, MODELS[model](tmp_path / "model", edit=mistake), "--backend", "cpu") as mistaken:
        assert distance(mistaken, model, "one") > 3 * TOLERANCE


def as_mlx_saves_it(_, tensors):
    for name in [name for name in tensors if "visual" in name]:
        values = tensors.pop(name)
        values = np.moveaxis(values, 1, -1) if values.ndim == 5 else values
        tensors[name.replace("model.visual", "vision_tower")] = np.ascontiguousarray(values)


def test_a_tower_in_the_form_of_mlx_gives_the_same_bits(roton, server, tmp_path):
    with Server(roton, towers.write_qwen(tmp_path, edit=as_mlx_saves_it), "--backend", "cpu") as other:
        assert np.array_equal(observe(other, CONVERSATIONS["one"])[1], observe(server, CONVERSATIONS["one"])[1])


@pytest.mark.parametrize("model", MODELS)
def test_the_emulated_gpu_agrees_with_transformers(roton_emulated, folders, model):
    with Server(roton_emulated, folders(model), "--backend", "cuda", "--context", 512, "--parallel", 1) as gpu:
        assert distance(gpu, model, "several" if model == "gemma4" else "one") < 2 * TOLERANCE
        assert "encoded on emulated GPU" in gpu.log()


def test_a_tower_that_would_crowd_the_gpu_runs_on_the_cpu(roton_emulated, folders):
    options = ["--backend", "cuda", "--gpu-memory", "1G", "--image-tokens", "16k", "--context", 512, "--parallel", 1]
    with Server(roton_emulated, folders("qwen3.5"), *options) as gpu:
        assert distance(gpu, "qwen3.5", "one") < 2 * TOLERANCE
        assert "encoded on CPU" in gpu.log()


def test_a_published_model_reads_a_sign(roton, sanitized, tmp_path):
    if sanitized:
        pytest.skip("its tower takes minutes under sanitizers")
    (tmp_path / "sign.jpg").write_bytes(pictures.save(pictures.sign("RIVER", 640, 480), "JPEG"))
    command = [roton, "run", download_smolvlm(), "What does the text say?"]
    command += ["--image", tmp_path / "sign.jpg", "--image-tokens", "64", "--temperature", "0", "--max-tokens", "12"]
    assert "river" in subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL).lower()


def block(api, file):
    if api == apis.MESSAGES:
        return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(file)}}
    if api == apis.RESPONSES:
        return {"type": "input_image", "image_url": data_url(file)}
    return {"type": "image_url", "image_url": {"url": data_url(file), "detail": "auto"}}


def with_image(api, message, file=FILE):
    if api == apis.OLLAMA:
        return message | {"images": [encoded(file)]}
    text = {"type": "input_text" if api == apis.RESPONSES else "text", "text": message["content"]}
    return message | {"content": [block(api, file), text]}


def in_a_result(api, file=FILE):
    call = apis.assistant(calls=[("call_1", "read_file", {"path": "a.png"})])
    return [apis.user("Look."), call, with_image(api, apis.result("call_1", "Read."), file)]


def asked(api, file=FILE):
    return [with_image(api, apis.user(QUESTION), file)]


@pytest.mark.parametrize("place", [asked, in_a_result])
def test_every_api_gives_the_model_the_same_image(server, place):
    def ask(api, stream=False, file=FILE):
        return apis.ask(server, api, place(api, file), stream, tools=apis.TOOLS, limit=12)

    first = ask(CHAT)
    assert all(ask(api, stream) == first for api in apis.APIS for stream in (False, True))
    other = ask(CHAT, file=png(300, 200, seed=5))
    assert other.prompt_tokens == first.prompt_tokens and other.content != first.content


def test_other_routes_take_images_too(server):
    expected = server.chat(asked(CHAT), max_tokens=8)
    body = {"prompt": QUESTION, "images": [encoded(FILE)], "stream": False}
    generated = server.post("/api/generate", body | {"options": {"temperature": 0, "num_predict": 8}})
    assert generated["response"] == expected["choices"][0]["message"]["content"]
    counted = server.post("/v1/messages/count_tokens", {"messages": asked(apis.MESSAGES)})
    assert counted["input_tokens"] == expected["usage"]["prompt_tokens"]


def test_a_stored_response_keeps_its_image(server):
    first = server.post(apis.RESPONSES, apis.request_body(apis.RESPONSES, asked(apis.RESPONSES), limit=1))
    later = {"input": "And?", "previous_response_id": first["id"], "max_output_tokens": 1}
    assert server.post(apis.RESPONSES, later)["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert "cannot see images" not in server.log()


@pytest.mark.parametrize("spell", [str, lambda text: text.rstrip("="), lambda text: f"{text[:76]}\r\n{text[76:]}"])
def test_base64_is_taken_as_people_write_it(server, spell):
    def ask(text):
        return apis.ask(server, apis.OLLAMA, [apis.user(QUESTION) | {"images": [text]}], limit=4)

    text = encoded(FILE + b"\0" * ((1 - len(FILE)) % 3))
    assert ask(spell(text)) == ask(spell(text.replace("+", "-").replace("/", "_"))) == ask(data_url(FILE))


def test_text_cannot_spell_an_image(server):
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    plain, other = (observe(server, [("user", [text, FILE])])[0] for text in ("", spelled))
    assert other == plain + len(spelled)


def counts(server):
    metrics = server.metrics()
    return metrics["roton_decoded_images_total"], metrics["roton_encoded_images_total"]


@pytest.mark.parametrize("model", MODELS)
def test_ten_screenshots_are_each_decoded_and_encoded_once(roton, folders, tmp_path, model):
    options = [folders(model), "--cache-dir", tmp_path, "--cache-disk", "1G"]
    conversation = []
    with Server(roton, *options) as first:
        for turn in range(10):
            conversation += [("user", [png(256, 256, turn), "Next."])]
            observe(first, conversation, 1)
            conversation += [("assistant", ["Seen. " * 12])]
        conversation += [("user", ["Which was the darkest?"])]
        _, expected = observe(first, conversation)
        observe(first, [("system", ["The text before them changes."]), *conversation], 1)
        first.wait_idle()
        assert counts(first) == (10, 10)
    with Server(roton, *options) as restarted:
        assert np.array_equal(observe(restarted, conversation)[1], expected)
        assert counts(restarted) == (0, 0)


def test_text_has_the_same_cache_with_and_without_the_tower(roton, folders, tmp_path):
    options = [folders("qwen3.5"), "--cache-dir", tmp_path, "--cache-disk", "1G"]
    with Server(roton, *options, "--no-vision") as blind:
        first = apis.ask(blind, CHAT, [apis.user(apis.LONG)], limit=8)
    with Server(roton, *options) as seeing:
        again = apis.ask(seeing, CHAT, [apis.user(apis.LONG)], limit=8)
    assert again == first and again.cached_tokens > again.prompt_tokens - 20


@pytest.mark.parametrize("model", MODELS)
def test_bits_depend_on_no_other_request_cache_or_draft(roton, folders, model):
    conversations = [[("user", ["Ab " * i, png(200 + 40 * (i % 2), 260, i % 3), "Hi. " * 9])] for i in range(6)]
    with Server(roton, folders(model), "--cache-memory", 0, "--draft", "off") as plain:
        alone = [observe(plain, conversation, 30)[1] for conversation in conversations]
    with Server(roton, folders(model), "--threads", 3, "--draft-depth", 3) as busy, ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda conversation: observe(busy, conversation, 30)[1], conversations * 2))
    assert np.array_equal(together, alone * 2)


def test_an_image_whose_tokens_see_one_another_may_be_longer_than_a_step(roton, tmp_path):
    def lengthen_table(_, tensors):
        name = "model.vision_tower.patch_embedder.position_embedding_table"
        tensors[name] = np.tile(tensors[name], (1, 8, 1))

    options = [towers.write_gemma(tmp_path / "model", lengthen_table), "--image-tokens", 600, "--backend", "cpu"]
    conversations = [[("user", ["Ab " * 50 * i, FILE, FILE, "Hi."])] for i in range(3)]
    with Server(roton, *options, "--cache-memory", 0) as plain:
        alone = [observe(plain, conversation) for conversation in conversations]
    with Server(roton, *options) as busy, ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda conversation: observe(busy, conversation, 40)[1][:6], conversations * 2))
    assert alone[0][0] > 1100 and np.array_equal(together, [tops for _, tops in alone] * 2)


@pytest.mark.parametrize("model", MODELS)
def test_check_covers_images(roton, folders, model):
    report = subprocess.check_output([roton, "check", folders(model), "--quick"], text=True)
    assert report.count("an image: ") == 5


def test_a_predictor_drafts_after_an_image_and_changes_nothing(roton, tmp_path):
    def add_predictor(config, tensors):
        text = families.Model(checkpoints.config_of(towers.SHAPE), checkpoints.tensor_shapes(towers.SHAPE))
        rng = np.random.default_rng(2)
        for name, size in families.with_mtp(text).shapes.items():
            if name.startswith("mtp."):
                tensors[name] = checkpoints.random_tensor(rng, "qwen3_5", name, size)
        config["text_config"]["mtp_num_hidden_layers"] = 1

    folder = towers.write_qwen(tmp_path, edit=add_predictor)
    with Server(roton, folder, "--draft", "mtp", "--draft-depth", 2) as drafting:
        assert distance(drafting, "qwen3.5", "several") < TOLERANCE
        assert drafting.metrics()["roton_drafted_tokens_total"]


def test_others_go_on_while_an_image_is_encoded_and_its_client_may_leave(roton, folders):
    with Server(roton, folders("qwen3.5"), "--image-tokens", "4k", "--backend", "cpu") as busy:
        large = pictures.save(Image.new("RGB", (2048, 2048), "red"))
        connection = busy.send(CHAT, {"messages": asked(CHAT, large), "max_tokens": 1})
        wait_until(lambda: counts(busy) == (1, 0))
        assert busy.chat("Hello", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert counts(busy) == (1, 0)
        connection.close()
        wait_until(lambda: busy.metrics()["roton_requests_cancelled_total"] == 1)


def refusal(server, api, messages, **fields):
    response = server.request(api, apis.request_body(api, messages, **fields))
    assert response.status == 400, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", apis.APIS)
def test_a_damaged_image_is_named_before_any_stream_begins(server, api, stream):
    messages = [*asked(api), apis.assistant("A grid."), *asked(api, FILE[: len(FILE) // 2])]
    expected = "image 2 of the conversation is a damaged PNG file: it is cut short"
    assert refusal(server, api, messages, stream=stream) == expected


@pytest.mark.parametrize("kind", ["jpeg", "jpeg-444-progressive", "webp", "gif"])
def test_no_file_that_is_cut_short_is_taken(server, kind):
    file = pictures.of_every_kind(90, 60)[kind]
    for length in (15, len(file) // 2):
        assert "is a damaged" in refusal(server, CHAT, asked(CHAT, file[:length]))


@pytest.mark.parametrize(
    ("image_url", "cause"),
    [
        ("https://example.invalid/a.png", "is a URL, and this server fetches nothing"),
        ("file:///a.png", "is a URL"),
        ("data:image/png;base64,*?", "is not base64"),
        ("data:image/png;base64,", "is empty"),
        (data_url(b"<svg/>"), "is no PNG, JPEG, WebP or GIF file"),
        (data_url(pictures.raw_png(20000, 20000, 8, 2, [])), "has 20000 x 20000 pixels, and the limit is"),
        (data_url(pictures.raw_png(70000, 1, 8, 2, [])), "has 70000 x 1 pixels"),
        (data_url(pictures.raw_png(0, 5, 8, 2, [])), "has no pixels"),
        (7, "must be a string"),
    ],
)
def test_a_bad_image_is_refused_by_its_place(server, image_url, cause):
    content = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": image_url}}]
    assert refusal(server, CHAT, [apis.user(content)]).startswith(f"messages[0].content[1].image_url.url {cause}")


def test_what_cannot_be_shown_is_refused(server):
    assert "only text can stand" in refusal(server, CHAT, [with_image(CHAT, apis.system("Hi")), apis.user("Hi")])
    uploaded = [apis.user([{"type": "input_image", "file_id": "file-1"}])]
    assert "names an uploaded file" in refusal(server, apis.RESPONSES, uploaded)
    before = counts(server)
    assert "prompt is too long" in refusal(server, CHAT, [apis.user([block(CHAT, png(2, 2))] * 1000)])
    assert "the limit of 1000" in refusal(server, CHAT, [apis.user([block(CHAT, png(2, 2))] * 1001)])
    assert counts(server) == before


def test_a_template_that_takes_only_strings_gets_the_models_own_placeholder(roton, server, tmp_path):
    with Server(roton, towers.write_qwen(tmp_path, checkpoints.CHAT_TEMPLATE), "--backend", "cpu") as plain:
        assert np.array_equal(observe(plain, CONVERSATIONS["several"])[1], observe(server, CONVERSATIONS["several"])[1])


def test_a_template_that_drops_images_is_an_error(roton, tmp_path):
    template = towers.QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "")
    with Server(roton, towers.write_qwen(tmp_path, template)) as dropping:
        assert "shows 0 of the conversation's 1 images" in refusal(dropping, CHAT, asked(CHAT))


def capabilities(server):
    listed = server.request("/v1/models").json()["data"][0]
    assert ("vision" in listed["roton_capabilities"]) == server.request("/props").json()["modalities"]["vision"]
    return server.post("/api/show", {"model": listed["id"]})["capabilities"]


def break_tower(_, tensors):
    del tensors["model.visual.merger.norm.bias"]


@pytest.mark.parametrize(("edit", "options"), [(None, ["--no-vision"]), (break_tower, [])])
def test_without_its_tower_a_model_gets_a_note_and_the_log_says_so(roton, server, tmp_path, edit, options):
    with Server(roton, towers.write_qwen(tmp_path, edit=edit), *options) as blind:
        noted = apis.ask(blind, CHAT, [apis.user(f"{NOTE}\n{QUESTION}")], limit=4)
        assert apis.ask(blind, CHAT, asked(CHAT), limit=4) == noted
        assert "cannot see images" in blind.log()
        assert ("merger.norm.bias is missing" in blind.log()) == bool(edit)
        assert "vision" in capabilities(server) and "vision" not in capabilities(blind)


def test_run_shows_images_to_a_model_here_or_in_a_server(roton, server, folders, tmp_path):
    def run(*arguments):
        command = [roton, "run", *arguments, QUESTION, "--temperature", "0", "--max-tokens", "8"]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)

    (tmp_path / "a.png").write_bytes(FILE)
    (tmp_path / "b.png").write_text(json.dumps({}))
    image = ["--image", tmp_path / "a.png"]
    expected = server.chat(asked(CHAT), max_tokens=8)["choices"][0]["message"]["content"]
    for target in ([folders("qwen3.5"), "--backend", "cpu"], ["any", "--url", server.url]):
        assert run(*target, *image).stdout.decode().strip() == expected.strip()
    assert b"b.png is no PNG" in run(folders("qwen3.5"), "--image", tmp_path / "b.png").stderr
    assert b"cannot see images" in run(folders("qwen3.5"), *image, "--no-vision").stderr
