import ctypes
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Literal, overload

from ._chat import Chat, Tool
from ._errors import Error, InvalidError
from ._handle import Handle
from ._native import Options, c_string, check, lib

TEXTS_PER_CALL = 256  # Ctrl-C is heard between calls


class Model:
    """A loaded model. Threads may share it: their replies run as one batch, with one prefix cache.

    `name` is a GGUF file, a Hugging Face folder, or a hub name, which is downloaded if need be. The options are those
    of `roton serve`, with sizes in bytes. 0 and None leave the choice to Roton, and the disk cache is off by default.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        backend: Literal["cpu", "cuda", "vulkan"] | None = None,
        quantize: Literal["q4", "q8"] | None = None,
        threads: int = 0,
        context: int = 0,
        parallel: int = 0,
        gpu_memory: int = 0,
        cache_memory: int = 0,
        cache_disk: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        image_tokens: int = 0,
        vision: bool = True,
    ) -> None:
        options = Options(size=ctypes.sizeof(Options), no_vision=not vision)
        numbers = dict(threads=threads, context=context, parallel=parallel, image_tokens=image_tokens)
        numbers |= dict(gpu_memory=gpu_memory, cache_memory=cache_memory, cache_disk=cache_disk)
        for key, number in numbers.items():
            setattr(options, key, number)
            if getattr(options, key) != number:  # ctypes wraps it around
                raise InvalidError(f"{key} is out of range: {number}")
        for key, word in dict(backend=backend, quantize=quantize, cache_dir=cache_dir).items():
            setattr(options, key, None if word is None else c_string(os.fsencode(word)))

        pointer = ctypes.c_void_p()
        check(lib.roton_model_open(c_string(os.fsencode(name)), options, ctypes.byref(pointer)))
        assert pointer.value
        self._handle = Handle("model", pointer.value, lib.roton_model_close)
        weakref.finalize(self, self._handle.close)
        self.context: int = lib.roton_model_context(pointer)  # in tokens
        self.dimensions: int = lib.roton_model_dimensions(pointer)  # of a vector; 0 if it does not embed
        self.sees: bool = lib.roton_model_sees(pointer)

    def chat(self, system: str | None = None, tools: Iterable[Tool] = ()) -> Chat:
        """Starts a conversation."""
        chat = Chat(self._handle, self)
        if system is not None:
            chat.add("system", system)
        for tool in tools:
            chat.add_tool(tool)
        return chat

    @overload
    def embed(self, texts: str, *, dimensions: int = 0, truncate: bool = False) -> list[float]: ...
    @overload
    def embed(
        self, texts: list[str] | tuple[str, ...], *, dimensions: int = 0, truncate: bool = False
    ) -> list[list[float]]: ...
    def embed(
        self, texts: str | Iterable[str], *, dimensions: int = 0, truncate: bool = False
    ) -> list[float] | list[list[float]]:
        """A vector for a text, or one for each. `dimensions` keeps the first values, and `truncate` cuts long texts."""
        if not self.dimensions:
            raise InvalidError("this is no embedding model")
        if not 0 <= dimensions <= self.dimensions:
            raise InvalidError(f"dimensions must be from 1 to this model's {self.dimensions}")
        vectors = self._run(
            [texts] if isinstance(texts, str) else texts,
            dimensions or self.dimensions,
            lambda model, batch, out: lib.roton_embed(model, batch, len(batch), dimensions, truncate, out),
        )
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, texts: Iterable[str], *, truncate: bool = True) -> list[float]:
        """How well each text answers the query, from 0 to 1, in the order given."""
        if isinstance(texts, str):
            raise TypeError("expected several texts, not a string")
        asked = c_string(query)
        scores = self._run(
            texts, 1, lambda model, batch, out: lib.roton_rerank(model, asked, batch, len(batch), truncate, out)
        )
        return [score for (score,) in scores]

    def _run(
        self, texts: Iterable[str], width: int, call: Callable[[int, ctypes.Array[ctypes.c_char_p], object], int]
    ) -> list[list[float]]:
        encoded = [c_string(text) for text in texts]
        rows: list[list[float]] = []
        for start in range(0, len(encoded), TEXTS_PER_CALL):
            batch = encoded[start : start + TEXTS_PER_CALL]
            values = (ctypes.c_float * (len(batch) * width))()
            try:
                with self._handle.use() as model:
                    check(call(model, (ctypes.c_char_p * len(batch))(*batch), values))
            except Error as error:
                if start:
                    error.args = (f"counting from text {start}: {error}",)
                raise
            rows += [values[at : at + width] for at in range(0, len(values), width)]
        return rows

    def close(self) -> None:
        """Stops its replies, writes out the disk cache and frees its memory. Collection and exit do the same."""
        self._handle.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
