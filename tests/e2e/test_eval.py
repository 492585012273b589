"""roton eval's figures, worked out again from the logits."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers.checkpoints import QWEN35, write_folder
from helpers.logits import log_softmax, mean_kl, run_roton, top1_agreement

TEXT = b"The quick brown fox jumps over the lazy dog.\n" * 4  # a token a byte


@pytest.fixture
def evaluate(roton, tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"))
    write_folder(tmp_path / "model")

    def evaluate(*options):
        command = [roton, "eval", "model", "--backend", "cpu", "--threads", "1", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return evaluate


def test_figures(evaluate, build, tmp_path):
    windows = [list(TEXT[:100]), list(TEXT[100:150])]
    exact, close = (
        np.concatenate([run_roton(build, tmp_path / "model", w, backend="cpu", **options).logits[:-1] for w in windows])
        for options in ({}, {"quantize": "q4"})
    )

    def perplexity(logits):
        return np.exp(-log_softmax(logits)[np.arange(148), windows[0][1:] + windows[1][1:]].mean())

    options = ["--text", "text", "--context", "100", "--tokens", "150"]
    assert json.loads(evaluate(*options, "--quantize", "q4", "--reference", "model", "--json").stdout) == pytest.approx(
        {
            "tokens": 148,
            "perplexity": perplexity(close),
            "reference_perplexity": perplexity(exact),
            "kl_divergence": mean_kl(exact, close),
            "top1_agreement": top1_agreement(exact, close),
        },
        rel=1e-4,
    )
    assert float(evaluate(*options).stdout.split()[-1]) == pytest.approx(perplexity(exact), rel=1e-4)


def test_refusals(evaluate, tmp_path):
    write_folder(tmp_path / "other", replace(QWEN35, vocabulary=300))
    (tmp_path / "short").write_text("a")
    for options, status, cause in [
        ([], 2, "--text"),
        (["--text", "absent"], 1, "absent"),
        (["--text", "short"], 1, "two tokens"),
        (["--text", "text", "--context", "5000"], 2, "context of 4096"),
        (["--text", "text", "--reference", "other"], 1, "another vocabulary"),
    ]:
        done = evaluate(*options)
        assert (done.returncode, done.stdout) == (status, "") and cause in done.stderr
