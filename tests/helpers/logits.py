"""Roton's logits for given tokens, and how far apart two sets of logits are. ROTON_TEST_BACKEND picks the back end."""

import json
import os
import subprocess
from dataclasses import dataclass

import numpy as np


@dataclass
class Run:
    logits: np.ndarray  # [tokens, vocabulary]
    fingerprint: str
    weight_bytes: int


def run_roton(build, model, tokens, **options):
    """Options are those of tests/drivers/dump_logits.c."""
    options = {"backend": os.environ.get("ROTON_TEST_BACKEND", "cpu"), "threads": 1} | options
    flags = [str(word) for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    ids = np.asarray(tokens, np.int32).tobytes()
    done = subprocess.run([build / "tests/dump_logits", model, *flags], input=ids, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    logits = np.frombuffer(done.stdout, np.float32).reshape(len(tokens), -1)
    return Run(logits, **json.loads(done.stderr.splitlines()[-1]))


def assert_exact(build, model):
    backend = os.environ.get("ROTON_TEST_BACKEND", "cpu")
    command = [build / "roton", "check", model, "--quick", "--threads", "1", "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, logits):
    pairs = ((log_softmax(expected), log_softmax(got)) for expected, got in zip(reference, logits, strict=True))
    return float(np.mean([np.exp(expected) @ (expected - got) for expected, got in pairs]))


def top1_agreement(reference, logits):
    return float(np.mean(reference.argmax(-1) == logits.argmax(-1)))
