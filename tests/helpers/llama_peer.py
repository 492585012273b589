"""llama.cpp's converter, quantiser and logits.

The first and last run in one worker process: the converter needs its own copy of the gguf package, and takes seconds
to import.
"""

import ctypes
import json
import logging
import multiprocessing
import re
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np


def _convert(source, folder, path, fused, options):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import ModelBase, TextModel
    from conversion.gemma import Gemma4Model
    from conversion.glm import Glm4MoeLiteModel
    from conversion.granite import GraniteHybridModel, GraniteModel
    from conversion.qwen import Qwen3_5MoeTextModel, Qwen3_5TextModel, Qwen3NextModel
    from conversion.qwen4exp import Qwen4ExpTextModel

    def load_settings(*arguments, load=ModelBase.load_hparams, **options):
        """The converter knows a dense Nemotron only as it is published: with a pattern, and no settings for experts."""
        settings = load(*arguments, **options)
        if settings.get("model_type", "").startswith(("qwen4", "granite")):  # transformers renames their layers' types
            return settings | json.loads((folder / "config.json").read_text())
        if "moe" not in settings.get("layers_block_type", ["moe"]):
            settings = {
                key: value for key, value in settings.items() if not re.search("expert|moe|^n_group$|topk", key)
            }
            letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
            settings["hybrid_override_pattern"] = "".join(letters[kind] for kind in settings["layers_block_type"])
        return settings

    logging.disable(logging.WARNING)
    config = (folder / "config.json").read_text()
    fusions = ["--fuse-qkv", "--fuse-gate-up-exps"] if re.search("qwen3_5_moe|gemma4", config) else ["--fuse-qkv"]
    sys.argv = ["convert", str(folder), "--outtype", "bf16", "--outfile", str(path), *(fusions if fused else [])]
    sys.argv += map(str, options)
    with (
        patch.object(ModelBase, "load_hparams", staticmethod(load_settings)),
        patch.object(TextModel, "get_vocab_base_pre", lambda *_: "qwen35"),  # the tests give ids, never text
        patch.object(Gemma4Model, "set_vocab", TextModel._set_vocab_gpt2),
        patch.object(Glm4MoeLiteModel, "set_vocab", TextModel._set_vocab_gpt2),
        patch.object(GraniteModel, "set_vocab", TextModel._set_vocab_gpt2),
        patch.object(GraniteHybridModel, "set_vocab", TextModel._set_vocab_gpt2),
        patch.object(Qwen3NextModel, "no_mtp", "mtp_num_hidden_layers" not in config),
        patch.object(
            Qwen4ExpTextModel, "_SHARED_INPUT_MERGES", Qwen4ExpTextModel._SHARED_INPUT_MERGES if fused else ()
        ),
        patch.object(Qwen3_5TextModel, "no_mtp", "mtp_num_hidden_layers" not in config),
        patch.object(Qwen3_5MoeTextModel, "no_mtp", "mtp_num_hidden_layers" not in config),
        patch.object(Qwen3_5TextModel, "_SHARED_INPUT_MERGES", Qwen3_5TextModel._SHARED_INPUT_MERGES if fused else ()),
    ):
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


class _Parameters(ctypes.Structure):
    """Room for either of llama.h's parameter structs, with the fields that start the context's."""

    _names = ["context", "batch", "micro_batch", "sequences", "snapshots", "outputs", "outputs_each"]
    _fields_ = [
        *((name, ctypes.c_uint32) for name in [*_names, "threads", "batch_threads"]),
        ("rest", ctypes.c_uint64 * 128),
    ]


class _Batch(ctypes.Structure):
    _pointers = ["tokens", "embeddings", "positions", "sequence_counts", "sequences", "wanted"]
    _fields_ = [("count", ctypes.c_int32), *((name, ctypes.c_void_p) for name in _pointers)]


_USE_EXTRA_BUFTS = 74  # its offset in llama_model_params
_KEY_TYPE, _VALUE_TYPE = 104, 108  # theirs in llama_context_params


def _logits(source, path, tokens, repacks, cache_type):
    library = ctypes.CDLL(str(source / "build/bin/libllama.so"))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        return ctypes.c_void_p(value) if result is ctypes.c_void_p else value

    call("backend_init", None)
    parameters = call("model_default_params", _Parameters)
    ctypes.c_bool.from_buffer(parameters, _USE_EXTRA_BUFTS).value = repacks
    model = call("model_load_from_file", ctypes.c_void_p, bytes(path), parameters)
    assert model, f"llama.cpp cannot load {path}"
    parameters = call("context_default_params", _Parameters)
    parameters.context = parameters.batch = len(tokens)
    parameters.threads = parameters.batch_threads = 1
    for offset in (_KEY_TYPE, _VALUE_TYPE) if cache_type else ():
        ctypes.c_int32.from_buffer(parameters, offset).value = cache_type
    context = call("init_from_model", ctypes.c_void_p, model, parameters)
    ids, wanted = np.asarray(tokens, np.int32), np.ones(len(tokens), np.int8)
    batch = _Batch(count=len(ids), tokens=ids.ctypes.data, wanted=wanted.ctypes.data)
    assert call("decode", ctypes.c_int32, context, batch) == 0
    vocabulary = call("vocab_n_tokens", ctypes.c_int32, call("model_get_vocab", ctypes.c_void_p, model))
    rows = call("get_logits", ctypes.POINTER(ctypes.c_float), context)
    logits = np.ctypeslib.as_array(rows, (len(ids), vocabulary)).copy()
    call("free", None, context)
    call("model_free", None, model)
    return logits


class LlamaPeer:
    def __init__(self, source):
        self.source = source
        self.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def convert(self, folder, path, fused=True, options=()):
        """Writes BF16, with the projections that share an input fused or not."""
        self.worker.submit(_convert, self.source, folder, path, fused, options).result()
        return path

    def quantize(self, path, kind):
        result = path.with_stem(f"{path.stem}-{kind}")
        if not result.exists():
            subprocess.run(
                [self.source / "build/bin/llama-quantize", "--allow-requantize", path, result, kind],
                check=True,
                capture_output=True,
            )
        return result

    def logits(self, path, tokens, repacks=True, cache_type=None):
        return self.worker.submit(_logits, self.source, path, tokens, repacks, cache_type).result()

    def close(self):
        self.worker.shutdown()
