"""`roton tokenize` against the tokenizers library."""

import json
import subprocess

import pytest
from helpers.vocabularies import mixed_text, write_vocabulary_gguf
from tokenizers import Tokenizer

PRESETS = {"smollm": "smollm", "qwen35_text": "qwen35"}


def run(roton, model, text):
    data = text if isinstance(text, bytes) else text.encode()
    return subprocess.run([roton, "tokenize", model], input=data, capture_output=True, timeout=60)


def tokenize(roton, model, text):
    result = run(roton, model, text)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def reference(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def assert_same(got, want):
    first = next((i for i, pair in enumerate(zip(got, want, strict=False)) if pair[0] != pair[1]), len(want))
    assert (got[first : first + 8], len(got)) == (want[first : first + 8], len(want)), f"from token {first}"


def edited(smollm, folder, edit):
    source = json.loads((smollm / "tokenizer.json").read_text())
    edit(source)
    (folder / "tokenizer.json").write_text(json.dumps(source))
    return folder


@pytest.mark.parametrize("name", PRESETS)
def test_a_megabyte_of_mixed_text_from_a_folder_and_from_gguf(roton, request, tmp_path, name):
    folder = request.getfixturevalue(name)
    text = mixed_text(1 << 20)
    want = reference(folder, text)
    assert_same(tokenize(roton, folder, text), want)
    assert_same(tokenize(roton, write_vocabulary_gguf(folder, tmp_path / "v.gguf", PRESETS[name]), text), want)


@pytest.mark.parametrize("name", PRESETS)
def test_very_long_runs(roton, request, name):
    folder = request.getfixturevalue(name)
    text = "|".join(unit * (200_000 // len(unit)) for unit in ["x", " ", "=", "7", "\n ", "\u0323\u0307"])
    assert_same(tokenize(roton, folder, text), reference(folder, text))


@pytest.mark.parametrize(("name", "normalises"), [("smollm", False), ("qwen35_text", True)])
def test_text_is_normalised_only_if_the_model_says_so(roton, request, name, normalises):
    folder = request.getfixturevalue(name)
    same = tokenize(roton, folder, "re\u0301sume\u0301") == tokenize(roton, folder, "r\u00e9sum\u00e9")
    assert same == normalises


def test_invalid_utf8_reads_as_replacement_characters(roton, smollm):
    data = b"ok \xf0\x9f then \xa9\xed\xa0\x80 and \xc0\xaf\xe2\x82"
    assert tokenize(roton, smollm, data) == reference(smollm, data.decode(errors="replace"))
    assert tokenize(roton, smollm, "") == []


def test_llama3_settings(roton, smollm, tmp_path):
    """Its pattern, whole pieces before merges, merges as pairs, and a leading token."""

    def edit(source):
        pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        pattern += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps = source["pre_tokenizer"]["pretokenizers"]
        steps[0] = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps[1]["use_regex"] = False
        source["model"]["ignore_merges"] = True
        source["model"]["merges"] = [pair.split(" ") for pair in source["model"]["merges"][:5000]]
        bos = "<|im_start|>"
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {bos: {"id": bos, "ids": [1], "tokens": [bos]}}
        template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
        source["post_processor"] = {"type": "Sequence", "processors": [template]}

    folder, text = edited(smollm, tmp_path, edit), "Hi " + mixed_text(50_000)
    assert_same(tokenize(roton, folder, text), reference(folder, text))


def test_a_file_with_a_byte_order_mark_and_crlf(roton, smollm, tmp_path):
    source = json.dumps(json.loads((smollm / "tokenizer.json").read_text()), indent=1)
    (tmp_path / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    text = mixed_text(5000)
    assert tokenize(roton, tmp_path, text) == reference(smollm, text)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t["model"].update(type="Unigram"), "Unigram"),
        (lambda t: t["model"].update(byte_fallback=True), "byte_fallback"),
        (lambda t: t["model"].update(unk_token="<|endoftext|>"), "unk_token"),
        (lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda t: t.update(pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
        (lambda t: t.update(pre_tokenizer=None), "pre_tokenizer"),
        (lambda t: t["added_tokens"][2].update(rstrip=True), "<|im_end|>"),
        (lambda t: t["added_tokens"][2].update(id=1 << 40), "token id"),
        (lambda t: t["model"]["merges"].append("no_such token"), "not in the vocabulary"),
    ],
)
def test_an_unsupported_tokenizer_is_refused(roton, smollm, tmp_path, edit, cause):
    result = run(roton, edited(smollm, tmp_path, edit), "Hi")
    assert result.returncode == 1
    assert "tokenizer.json" in result.stderr.decode() and cause in result.stderr.decode()


@pytest.mark.parametrize("keep", [0, 0.001, 0.3, 0.9])
def test_a_cut_off_file_is_refused(roton, smollm, tmp_path, keep):
    data = (smollm / "tokenizer.json").read_bytes()
    (tmp_path / "tokenizer.json").write_bytes(data[: int(len(data) * keep)])
    result = run(roton, tmp_path, "Hi")
    assert result.returncode == 1 and b"tokenizer.json" in result.stderr


@pytest.mark.parametrize(("model", "pre", "cause"), [("llama", "default", b"'llama'"), ("gpt2", "novel", b"'novel'")])
def test_an_unsupported_gguf_tokenizer_is_refused(roton, smollm, tmp_path, model, pre, cause):
    result = run(roton, write_vocabulary_gguf(smollm, tmp_path / "v.gguf", pre, model), "Hi")
    assert result.returncode == 1 and cause in result.stderr
