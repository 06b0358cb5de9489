"""A loaded decoder or encoder-decoder."""

import logging
from collections import abc
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from kvcache.paged import PagedKVCacheManager
from pipelines.atomic import check_writable, staged_file
from pipelines.bundle.resolve import Bundle
from pipelines.engine.prompts import Prompt, RequestBuilder
from pipelines.engine.request import Request
from pipelines.errors import OptionError, PipelinesError, user_errors
from pipelines.library.driver import Driver, Progress
from pipelines.library.results import Completion, Score
from pipelines.library.scoring import score_texts
from pipelines.library.sequence import Sequence
from pipelines.library.weights import LiveWeights
from pipelines.models.decoder import DecoderModel, Seq2SeqModel
from pipelines.options import (
    MAX_BATCH_SIZE,
    GenerationOptions,
    LoadOptions,
    PathLike,
    check_number,
    check_switch,
    checked_path,
    from_keywords,
)

if TYPE_CHECKING:
    from pipelines.library.text_encoder import TextEncoder

_log = logging.getLogger("pipelines")


class Stream:
    """Iterates over pieces of text as they are generated. `completion` is set once they have ended."""

    def __init__(self, driver: Driver, request: Request) -> None:
        self.completion: Completion | None = None
        self._steps = driver.run([request])
        self._sent = 0

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        for progress, ended in self._steps:
            assert isinstance(progress, Progress)
            if ended:
                self.completion = progress.completion(0)
            if piece := progress.total.text[self._sent :]:
                self._sent += len(piece)
                return piece
        raise StopIteration

    def close(self) -> None:
        """Stops generating. Dropping the stream does too."""
        self._steps.close()


class LanguageModel:
    """Made by `pipelines.load`. Safe to call from several threads, whose requests run in one batch."""

    def __init__(self, bundle: Bundle, options: LoadOptions) -> None:
        self._model = (Seq2SeqModel if bundle.plan.architecture.kind == "seq2seq" else DecoderModel)(bundle, options)
        self._builder = RequestBuilder(self._model)
        self._driver = Driver(self._model)
        self._weights = LiveWeights(self._model)

    @property
    def max_length(self) -> int:
        return self._model.max_length

    @property
    def max_batch_size(self) -> int:
        return self._model.max_batch_size

    @user_errors()
    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_switch("add_special_tokens", add_special_tokens)
        return self._model.tokenizer.encode(text, add_special_tokens=bool(add_special_tokens))

    def detokenize(self, token_ids: abc.Sequence[int]) -> str:
        return self._model.tokenizer.decode(self._model.checked_ids(token_ids))

    @overload
    def generate(self, prompt: str, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompt: abc.Sequence[Any], **options: Any) -> Any: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Completes a prompt: text, token ids or a list of chat messages. A list of prompts gives a list.

        The options are those of `pipelines generate`, such as `max_new_tokens=64` or `raw=True`.
        """
        build = self._builder.with_options(from_keywords(GenerationOptions, options))
        whole = str | list | tuple | np.ndarray
        several = isinstance(prompt, list | tuple) and all(isinstance(each, whole) for each in prompt)
        requests = [build(each) for each in (prompt if several else [prompt])]
        completions = []
        for index, result in enumerate(self._driver.finish(requests)):
            if isinstance(result, Exception):
                raise result
            completions.append(result.completion(index))
        return completions if several else completions[0]

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate`, for one prompt. With beams the text comes at the end, in one piece."""
        return Stream(self._driver, self._builder.with_options(from_keywords(GenerationOptions, options))(prompt))

    def score(self, text: str, *, source: str | None = None, stride: int | None = None, logprobs: int = 0) -> Score:
        """The log-likelihood of a text; for an encoder-decoder, as the target of a `source`.

        A text longer than the context is read in windows that advance by `stride`, half a context by default.
        """
        (result,) = score_texts(self._driver, self._builder, [(text, source)], stride=stride, logprobs=logprobs)
        if isinstance(result, Exception):
            raise result
        return result

    def text_encoder(self, *, granularity: int = 32) -> "TextEncoder":
        """The encoder of an encoder-decoder, for callers that need a state for every token."""
        from pipelines.library.text_encoder import TextEncoder

        if not self._builder.has_encoder:
            raise PipelinesError(f"{self._model.bundle.name} is a decoder; its hidden states come from sequence()")
        return TextEncoder(self._model, self._model.max_source_length, granularity, self._driver.exclusive)

    def sequence(self) -> Sequence:
        """An empty sequence, for a loop of your own."""
        self._need_decoder("a sequence")
        return Sequence(self._driver)

    def configure(self, *, max_length: int | None = None, max_batch_size: int | None = None) -> None:
        """Changes the context limit or the batch capacity, without compiling. Resets the cache."""
        check_number("max_batch_size", max_batch_size, 1, MAX_BATCH_SIZE, whole=True)
        length = None if max_length is None else self._model.length_limit("max_length", max_length)
        with self._driver.exclusive():
            self._driver.reset(length, max_batch_size)

    def reset_cache(self) -> None:
        """Forgets all prefixes and empties open sequences. Requests in progress fail."""
        self.configure()

    @user_errors()
    def cache_dump(self, path: PathLike, *, max_position: int | None = None) -> int:
        """Saves the prefix cache, each sequence cut to `max_position` tokens. Returns how many tokens it wrote."""
        from kvcache import snapshot

        check_number("max_position", max_position, 0, whole=True)
        self._check_dump(checked_path("path", path))
        with self._driver.exclusive(), staged_file(Path(path)) as staging:
            return snapshot.dump(self._prefix_cache(), staging, self._weights.fingerprint, max_position)

    @user_errors()
    def cache_load(self, path: PathLike, *, max_position: int | None = None) -> int:
        """Adds a snapshot to the prefix cache. Returns how many tokens that added."""
        from kvcache import snapshot

        check_number("max_position", max_position, 0, whole=True)
        with self._driver.exclusive():
            added, dropped = snapshot.load(
                self._prefix_cache(), checked_path("path", path), self._weights.fingerprint, max_position
            )
        if dropped:
            _log.warning("%d tokens of %s found no room in the KV cache.", dropped, path)
        return added

    def get_input_embeddings(self) -> np.ndarray:
        """A float32 copy, [vocabulary, hidden]."""
        return self._weights.read("embeddings")

    def get_output_embeddings(self) -> np.ndarray:
        return self._weights.read(self._weights.head)

    def set_input_embeddings(self, embeddings: np.ndarray) -> None:
        """As `set_weights`. Where the two are tied, this sets the output embeddings too."""
        self.set_weights({self._weights.source_name("embeddings"): embeddings})

    def set_output_embeddings(self, embeddings: np.ndarray) -> None:
        self.set_weights({self._weights.source_name(self._weights.head): embeddings})

    @user_errors()
    def set_weights(self, weights: abc.Mapping[str, np.ndarray] | PathLike) -> None:
        """Replaces weights without compiling, and resets the cache. Changes nothing if any does not fit.

        Takes a checkpoint of the same shape (a folder or a hub id), or any number of arrays under their names in
        the checkpoint. Values are stored in the encoding that the model was loaded with.
        """
        with self._driver.exclusive():
            self._weights.replace(weights)
            self._driver.reset()

    def _need_decoder(self, what: str) -> None:
        if self._builder.has_encoder:
            raise PipelinesError(f"{what} needs a decoder, but {self._model.bundle.name} is an encoder-decoder")

    def _prefix_cache(self) -> PagedKVCacheManager:
        self._need_decoder("a cache snapshot")
        cache = self._model.cache
        if not isinstance(cache, PagedKVCacheManager):
            raise OptionError("cache_strategy", "naive keeps no prefixes, so it has no snapshots")
        if not cache.prefix_cache:
            raise PipelinesError("a snapshot holds the prefix cache, which is turned off")
        return cache

    def _check_dump(self, path: Path) -> None:
        """Lets a command fail before its work, not after."""
        from kvcache.snapshot import is_snapshot

        self._prefix_cache()
        check_writable(path)
        if path.exists() and path.stat().st_size and not is_snapshot(path):
            raise PipelinesError(f"{path} exists and is not a cache snapshot; choose another file")
