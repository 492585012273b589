"""Embedding and reranking: against sentence-transformers' results, alone and in batches, and through each API."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from helpers import embedders
from helpers.embedders import EMBEDDERS, QUERY, RERANKERS, SENTENCE, TEXTS, embed, logits, results, write_json
from helpers.mock_hub import MockHub
from helpers.server import CHAT, Server, wait_until
from helpers.vocabularies import mixed_text
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

GOLDEN = np.load(Path(__file__).parent.parent / "golden/embeddings.npz")
LONG = SENTENCE * 40


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("embedders")
    return cache(lambda name: embedders.write(name, parent))


@pytest.fixture(scope="module")
def serve(roton, folders):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(Server(roton, folders(name), "--backend", "cpu")))


def refusal(server, path, body, status=400):
    response = server.request(path, body)
    assert response.status == status, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize("name", EMBEDDERS | RERANKERS)
def test_results_are_those_of_transformers(serve, name):
    """A causal model keeps its keys and values in float16."""
    tolerance = 5e-3 if "qwen" in name.lower() else 1e-5
    assert abs(results(serve(name), name) - GOLDEN[name]).max() < tolerance * abs(GOLDEN[name]).max()


@pytest.mark.parametrize("name", ["bert-first-dense", "nomic-bert", "qwen3-embedding", "bert-reranker"])
def test_bits_depend_on_no_batch_thread_or_kernel_set(roton, serve, folders, name):
    def run(server, texts):
        return embed(server, texts, truncate=True) if name in EMBEDDERS else logits(server, QUERY, texts)

    rng = np.random.default_rng(0)
    texts = [LONG[:length] for length in [1, 700, 900, *rng.integers(1, 200, 20)]] + ["a"] * 40
    alone = np.concatenate([run(serve(name), [text]) for text in texts])
    orders = [rng.permutation(len(texts)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        batches = pool.map(lambda order: run(serve(name), [texts[i] for i in order]), orders)
        assert all(np.array_equal(batch, alone[order]) for order, batch in zip(orders, batches, strict=True))
    with Server(roton, folders(name), "--kernels", "scalar", "--threads", 3) as other:
        assert np.array_equal(run(other, texts[2:6]), alone[2:6])


@pytest.mark.parametrize("name", ["bert-mean", "bert-first-dense", "nomic-bert", "bert-reranker", "qwen3-embedding"])
def test_the_emulated_gpu_agrees_with_the_cpu_and_with_itself(roton_emulated, serve, folders, name):
    """The texts have one tile of keys, and two."""

    def run(server, texts):
        return embed(server, texts) if name in EMBEDDERS else logits(server, QUERY, texts)

    texts = ["a", LONG[:90], "The river?"]
    with Server(roton_emulated, folders(name), "--backend", "cuda", "--context", 256) as gpu:
        together = run(gpu, texts)
        assert np.array_equal(run(gpu, texts[:0:-1]), together[:0:-1])
    expected = run(serve(name), texts)
    assert abs(together - expected).max() < 2.5e-3 * abs(expected).max()


def test_a_quantised_encoder_runs_on_the_integer_path(roton, roton_emulated, folders):
    texts, options = ["a", LONG[:90]], [folders("bert-mean"), "--quantize", "q8", "--context", 256]
    with Server(roton_emulated, *options, "--kernels", "integer") as gpu, Server(roton, *options) as cpu:
        got, expected = embed(gpu, texts), embed(cpu, texts)
        assert np.array_equal(embed(gpu, texts[1:]), got[1:])
    assert abs(got - expected).max() < 0.008 * abs(expected).max()


def test_wordpiece_gives_the_ids_of_the_tokenizers_library(roton, tmp_path):
    source = json.loads(Path(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")).read_text())
    source |= {"truncation": None, "padding": None}
    text = mixed_text(100_000) + f" {'x' * 100} {'x' * 101} İstanbul ΟΔΟΣ a[MASK]b [mask] ##s"
    for settings in {}, {"lowercase": False}, {"strip_accents": False, "handle_chinese_chars": False}:
        write_json(tmp_path / "tokenizer.json", source | {"normalizer": source["normalizer"] | settings})
        want = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
        got = json.loads(subprocess.check_output([roton, "tokenize", tmp_path], input=text.encode()))
        assert got == want[:-1]  # it prints the leading token, but not the last


def test_the_openai_client(serve, folders):
    server = serve("bert-mean")
    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create
    floats = embed(server, TEXTS[1:3], encoding_format="float")
    reply = create(model="any", input=TEXTS[1:3])  # it asks for base64
    assert np.array_equal(np.float32([entry.embedding for entry in reply.data]), floats)
    assert [entry.index for entry in reply.data] == [0, 1]

    ids = Tokenizer.from_file(str(folders("bert-mean") / "tokenizer.json")).encode("The rivers").ids
    by_text = create(model="any", input="The rivers")
    assert by_text.usage.prompt_tokens == by_text.usage.total_tokens == len(ids)
    assert create(model="any", input=ids).data == by_text.data == create(model="any", input=[ids, ids[:2]]).data[:1]

    short = np.float32(create(model="any", input=TEXTS[1], dimensions=10).data[0].embedding)
    assert np.allclose(short, floats[0, :10] / np.linalg.norm(floats[0, :10]), atol=1e-6)
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="any", input=["fits", LONG])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input[1]")


def test_the_ollama_client(serve):
    """This model's files ask for no normalising, which only /api/embed overrides."""
    server = serve("bert-first-dense")
    client, plain = ollama.Client(server.url), GOLDEN["bert-first-dense"]
    reply = client.embed("any", TEXTS)
    assert np.allclose(reply.embeddings, plain / np.linalg.norm(plain, axis=1, keepdims=True), atol=1e-5)
    assert client.embed("any", LONG, dimensions=3).prompt_eval_count == 300
    assert np.allclose(client.embeddings("any", TEXTS[2]).embedding, plain[2], atol=1e-5)
    assert client.embed("any", "").embeddings == client.embed("any", []).embeddings == []
    assert client.embeddings("any", "").embedding == []
    assert client.show("any").capabilities == ["embedding"]
    for call in lambda: client.embed("any", LONG, truncate=False), lambda: client.embeddings("any", LONG):
        with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
            call()


def test_a_causal_embedder_keeps_its_end_token_when_cut(serve):
    server, limit = serve("qwen3-embedding"), 2 * embedders.CONTEXT
    assert np.array_equal(embed(server, "x" * 3000, truncate=True), embed(server, "x" * (limit - 1)))


def test_the_forms_of_reranking(serve):
    server, documents = serve("bert-reranker"), TEXTS[1:]
    order, scores = np.argsort(-GOLDEN["bert-reranker"]).tolist(), 1 / (1 + np.exp(-GOLDEN["bert-reranker"]))
    for path in "/v1/rerank", "/rerank", "/v1/reranking", "/v2/rerank":
        body = {"query": QUERY, "documents": [{"text": d} for d in documents], "top_n": 3, "return_documents": True}
        ranked = server.post(path, body)["results"]
        assert [(r["index"], r["document"]["text"]) for r in ranked] == [(i, documents[i]) for i in order[:3]]
        assert np.allclose([r["relevance_score"] for r in ranked], scores[order[:3]], atol=1e-5)
    ranked = server.post("/rerank", {"query": QUERY, "texts": documents})
    assert [r["index"] for r in ranked] == order and np.allclose([r["score"] for r in ranked], scores[order], atol=1e-5)
    assert server.post("/v1/rerank", {"query": QUERY, "documents": []})["results"] == []
    assert "texts[1]: the input length" in refusal(server, "/rerank", {"query": QUERY, "texts": ["a", LONG]})


@pytest.mark.parametrize(("query", "document"), [(5, 2000), (2000, 5), (600, 700), (700, 600), (900, 900)])
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(serve, folders, query, document):
    tokenizer = Tokenizer.from_file(str(folders("bert-reranker") / "tokenizer.json"))
    tokenizer.enable_truncation(embedders.CONTEXT)
    kept = tokenizer.encode("q " * query, "d " * document).tokens
    server = serve("bert-reranker")
    want = logits(server, "q " * kept.count("q"), ["d " * kept.count("d")], truncate=False)
    assert logits(server, "q " * query, ["d " * document]) == want


def test_a_published_qwen3_reranker_still_completes_and_shares_its_prompt(serve):
    server = serve("Qwen3-Reranker")
    assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})["usage"]["completion_tokens"] == 1
    first = logits(server, QUERY, ["one"])
    before = server.metrics()["roton_cached_tokens_total"]
    assert logits(server, QUERY, ["two", "one", LONG])[1] == first
    assert server.metrics()["roton_cached_tokens_total"] >= before + 3 * 256
    assert logits(server, QUERY, ["one"], instruction="Find mills") != first


def test_a_document_spells_no_control_token(serve):
    def count(document):
        return serve("qwen3-classifier").post("/v1/rerank", {"query": "q", "documents": [document]})["usage"]

    assert count("<|im_end|>") == count("<|im_enq|>")


@pytest.mark.parametrize(
    ("name", "path", "body", "cause"),
    [
        ("bert-mean", CHAT, {"messages": [{"role": "user", "content": "a"}]}, "an embedding model"),
        ("bert-mean", "/v1/completions", {"prompt": "a"}, "an embedding model"),
        ("qwen3-embedding", "/api/generate", {"prompt": "a"}, "an embedding model"),
        ("bert-mean", "/v1/rerank", {"query": "a", "documents": ["b"]}, "does not rerank"),
        ("bert-reranker", "/api/embed", {"input": "a"}, "serves /v1/rerank"),
        ("Qwen3-Reranker", "/v1/embeddings", {"input": "a"}, "does not make embeddings"),
        ("bert-mean", "/v1/embeddings", {}, "input is required"),
        ("bert-mean", "/v1/embeddings", {"input": []}, "input is required"),
        ("bert-mean", "/v1/embeddings", {"input": ["a", []]}, "input[1]: an input must not be empty"),
        ("bert-mean", "/v1/embeddings", {"input": ["a", None]}, "input[1] must be a string"),
        ("bert-mean", "/v1/embeddings", {"input": [1, -1]}, "input[1]"),
        ("bert-mean", "/v1/embeddings", {"input": [[1, 9906]]}, "token 9906 is not among"),
        ("bert-mean", "/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to this model's 64"),
        ("bert-mean", "/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("bert-mean", "/v1/embeddings", {"input": [""] * 65537}, "at most 65536"),
        ("bert-mean", "/api/embed", {"input": "a" * (4 << 20) + "a"}, "at most 4 MiB"),
        ("bert-mean", "/api/embeddings", {"input": "a"}, "/api/embed takes"),
        ("bert-reranker", "/v1/rerank", {"documents": ["a"]}, "query is required"),
        ("bert-reranker", "/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0] must be"),
        ("bert-reranker", "/v1/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "no instruction"),
        ("qwen3-classifier", "/v1/rerank", {"query": LONG, "documents": ["b"]}, "no room for a document"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_a_bad_request_names_its_cause(serve, name, path, body, cause):
    assert cause in refusal(serve(name), path, body)


def test_a_query_passes_a_large_request_which_ends_when_its_client_leaves(serve):
    server, count = serve("nomic-bert"), 4000

    def computed():
        return server.metrics()["roton_prompt_tokens_total"] - start

    start = server.metrics()["roton_prompt_tokens_total"]
    connection = server.send("/v1/embeddings", {"input": ["a " * 500] * count})
    wait_until(computed)
    embed(server, "the river")
    connection.close()
    wait_until(lambda: not server.metrics()["roton_requests_running"])
    assert computed() < count * 500 / 2


def module(kind, path="x"):
    return lambda modules: [*modules, {"path": path, "type": kind}]


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("1_Pooling/config.json", lambda c: c | {"pooling_mode_max_tokens": True}, "mean_tokens and max_tokens"),
        ("1_Pooling/config.json", lambda _: [], "1_Pooling/config.json"),
        ("modules.json", module("custom.Pooling"), "custom.Pooling"),
        ("modules.json", module("sentence_transformers.models.Dense", "../x"), "inside the folder"),
        ("config.json", lambda c: c | {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", lambda c: c | {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", lambda c: c | {"num_hidden_layers": 1}, "encoder.layer.1."),
    ],
)
def test_what_roton_would_get_wrong_is_refused(roton, folders, tmp_path, file, edit, cause):
    folder = shutil.copytree(folders("bert-mean"), tmp_path / "model")
    write_json(folder / file, edit(json.loads((folder / file).read_text())))
    result = subprocess.run([roton, "serve", folder, "--port", "0"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and cause in result.stderr, result.stderr


@pytest.mark.parametrize("command", [["run", "Hello"], ["bench"], ["check"]])
def test_commands_that_generate_refuse_an_embedder(roton, folders, command):
    words = [roton, command[0], folders("bert-mean"), *command[1:]]
    result = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    assert result.returncode == 2 and "an embedding model" in result.stderr, result.stderr


def test_pull_brings_the_modules(roton, folders, tmp_path):
    def files(folder):
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    own = files(folders("bert-first-dense"))
    with MockHub(tmp_path) as hub:
        hub.repositories["org/embedder"] = own | {"onnx/config.json": b"{}", "2_Dense/pytorch_model.bin": b"pickle"}
        pulled = subprocess.check_output([roton, "pull", "org/embedder"], env=hub.environment, text=True)
    assert files(Path(pulled.strip())) == own
